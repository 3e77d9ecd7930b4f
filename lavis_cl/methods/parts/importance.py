"""What EWC and MAS share.

The loss has no factor of one half, and a weight's anchor is its value after the previous task:

    L = CE + strength * sum_i importance_i * (weight_i - anchor_i)²
"""

import random
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import FRACTION, NOT_NEGATIVE, POSITIVE
from lavis_cl.methods.base import Batch, Loss, TaskData
from lavis_cl.methods.vanilla import ADAPTER, Vanilla


@dataclass
class ImportanceSettings:
    strength: Annotated[float, TRAINING, NOT_NEGATIVE] = 1.0
    """The weight of the penalty on moving important weights."""
    decay: Annotated[float, TRAINING, FRACTION] = 1.0
    """What the earlier tasks' importances are multiplied by before a new task's are added."""
    importance_samples: Annotated[int, TRAINING, POSITIVE] = 1000
    """How many samples of each task give its importances."""


class ImportancePenalty(Vanilla):
    settings: ImportanceSettings
    anchor: Tensor
    importance: Tensor

    @abstractmethod
    def objective(self, batch: Batch) -> Tensor:
        """The scalar whose gradient shows which weights matter for the one sample in `batch`."""

    @abstractmethod
    def measure(self, gradient: Tensor) -> Tensor:
        """Turns one sample's gradient into importances."""

    def add_task(self, name: str) -> None:
        super().add_task(name)
        if self.is_first_task:
            for buffer in ("anchor", "importance"):
                self.register_buffer(buffer, torch.zeros_like(self.backbone.adapters.vector(ADAPTER)))

    def loss(self, batch: Batch) -> Loss:
        if self.is_first_task:
            return super().loss(batch)
        drift = self.backbone.adapters.vector(ADAPTER) - self.anchor
        return super().loss(batch) + Loss(penalty=self.settings.strength * (self.importance * drift.square()).sum())

    def end_task(self, task: TaskData) -> dict[str, Any]:
        records = random.sample(task.records, min(len(task.records), self.settings.importance_samples))
        weights = list(self.backbone.adapters.parameters(ADAPTER).values())
        new = task.mean_gradient(self.objective, weights, records, self.measure)
        self.importance = self.settings.decay * self.importance + new
        self.anchor = self.backbone.adapters.vector(ADAPTER).detach()
        return {}
