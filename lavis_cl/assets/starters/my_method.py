"""A method to start from: fine-tuning that is pulled towards the adapter as it was after the previous task."""

from dataclasses import dataclass
from typing import Any

from lavis_cl.methods import ADAPTER, Batch, Loss, TaskData, Vanilla, register_method


@dataclass
class Settings:
    strength: float = 0.1  # each field becomes a key under model.method


@register_method("my_method")
class MyMethod(Vanilla):
    Settings = Settings
    copies = ("previous",)  # a frozen adapter beside the one that trains

    def loss(self, batch: Batch) -> Loss:
        if self.is_first_task:
            return super().loss(batch)
        drift = self.backbone.adapters.vector(ADAPTER) - self.backbone.adapters.vector("previous")
        return super().loss(batch) + Loss(drift=self.settings.strength * drift.square().sum())

    def end_task(self, task: TaskData) -> dict[str, Any]:
        self.backbone.adapters.blend("previous", ADAPTER, keep=0)  # copies the trained adapter
        return {}
