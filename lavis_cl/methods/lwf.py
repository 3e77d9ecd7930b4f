"""Learning without forgetting (Li and Hoiem, TPAMI 2017).

    L = CE + strength * KL(previous adapter || current adapter)

Both terms are on the current task's batch. The second is not multiplied by the square of the temperature.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch

from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import NOT_NEGATIVE, POSITIVE
from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Batch, Loss, TaskData
from lavis_cl.methods.parts.losses import distillation
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER, Vanilla

PREVIOUS = "previous"


@dataclass
class LwFSettings:
    strength: Annotated[float, TRAINING, NOT_NEGATIVE] = 1.0
    """The weight of the distillation from the previous task's adapter."""
    temperature: Annotated[float, TRAINING, POSITIVE] = 2.0
    """The temperature of both softmaxes in the distillation."""


@register_method("lwf")
class LwF(Vanilla):
    Settings = LwFSettings
    settings: LwFSettings
    copies = (PREVIOUS,)

    def begin_task(self, task: TaskData) -> Sequence[Record]:
        self.backbone.adapters.blend(PREVIOUS, ADAPTER, keep=0)
        return super().begin_task(task)

    def loss(self, batch: Batch) -> Loss:
        if self.is_first_task:
            return super().loss(batch)
        with torch.no_grad():
            teacher = self.predict(PREVIOUS, batch)
        student = self.predict(ADAPTER, batch)
        return Loss(
            answer=batch.cross_entropy(student).mean(),
            distillation=self.settings.strength * distillation(teacher, student, self.settings.temperature),
        )
