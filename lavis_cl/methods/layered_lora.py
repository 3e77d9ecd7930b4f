"""Layered-LoRA, the architecture of ConStruct-VL (Smith et al., CVPR 2023), without its pseudo-replay.

Each task adds an adapter that starts at zero. All are summed, in training and testing, and only the newest trains.
"""

from collections.abc import Sequence

from lavis_cl.backbones.features import Features
from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Answer, Batch, Loss, Method, TaskData
from lavis_cl.methods.registry import register_method


@register_method("layered_lora")
class LayeredLora(Method):
    @property
    def layers(self) -> list[str]:
        return [f"layer_{index}" for index in range(len(self.tasks))]

    def add_task(self, name: str) -> None:
        super().add_task(name)
        self.backbone.adapters.add(self.layers[-1])

    def begin_task(self, task: TaskData) -> Sequence[Record]:
        self.backbone.adapters.train_only(self.layers[-1])
        return task.records

    def loss(self, batch: Batch) -> Loss:
        return Loss(answer=self.answer_loss(self.layers, batch))

    def answer(self, features: Features, questions: Sequence[str]) -> list[Answer]:
        return [Answer(text) for text in self.answer_with(self.layers, features, questions)]
