"""Plain sequential fine-tuning: one adapter learns each task in turn, and nothing guards the earlier ones."""

from collections.abc import Sequence

from torch import Tensor

from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Answer, Batch, Method, TaskData, register_method

ADAPTER = "vqa"


@register_method("vanilla")
class Vanilla(Method):
    def add_task(self, name: str) -> None:
        if not self.tasks:
            self.backbone.adapters.add(ADAPTER)
        super().add_task(name)

    def begin_task(self, task: TaskData) -> Sequence[Record]:
        self.backbone.adapters.train_only(ADAPTER)
        return task.records

    def loss(self, batch: Batch) -> Tensor:
        return self.answer_loss(ADAPTER, batch)

    def answer(self, features: Tensor, questions: Sequence[str]) -> list[Answer]:
        return [Answer(text) for text in self.answer_with(ADAPTER, features, questions)]
