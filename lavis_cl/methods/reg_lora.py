"""RegLoRA, from SEFE (Chen et al., ICML 2025): later tasks keep away from the entries that earlier ones changed most.

    L = CE + strength * mean_layers mean_{(j, k) in the earlier tasks' lists} |B_t A_t|_jk

A task's list has the places of the largest `share` of |B A|, and a place counts once for each list that has it. The
authors merge each adapter into the model. Here the old ones stay active, which gives the same outputs.

The lists are not saved. While a 7B model trains, they take 0.5 GB for each earlier task.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lavis_cl.backbones.base import Backbone
from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import FRACTION, NOT_NEGATIVE, POSITIVE
from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Batch, Loss, TaskData
from lavis_cl.methods.layered_lora import LayeredLora
from lavis_cl.methods.registry import register_method


@dataclass
class RegLoraSettings:
    strength: Annotated[float, TRAINING, NOT_NEGATIVE] = 2500.0
    """The weight of the penalty on changing the entries that an earlier adapter changed most."""
    share: Annotated[float, TRAINING, FRACTION, POSITIVE] = 0.02
    """The fraction of each matrix that an earlier adapter protects."""


@register_method("reg_lora")
class RegLora(LayeredLora):
    Settings = RegLoraSettings
    settings: RegLoraSettings

    def __init__(self, backbone: Backbone, settings: RegLoraSettings) -> None:
        super().__init__(backbone, settings)
        self.require_lora()

    @torch.no_grad()
    def begin_task(self, task: TaskData) -> Sequence[Record]:
        """The lists follow from the old adapters, so no checkpoint holds them. A 7B model's take 0.5 GB a task."""
        self.protected: dict[str, Tensor] = {}
        if not self.is_first_task:
            for layer, pairs in self.factors().items():
                self.protected[layer] = torch.cat([self._largest(b @ a) for a, b in pairs[:-1]])
        return super().begin_task(task)

    def loss(self, batch: Batch) -> Loss:
        if self.is_first_task:
            return super().loss(batch)
        with torch.autocast(self.backbone.device.type, enabled=False):
            # Computed again in the backward pass: all layers' products together are as large as the model.
            means = [
                checkpoint(_mean_size, *pairs[-1], self.protected[layer], use_reentrant=False)
                for layer, pairs in self.factors().items()
            ]
        return super().loss(batch) + Loss(penalty=self.settings.strength * torch.stack(means).mean())

    def _largest(self, change: Tensor) -> Tensor:
        return change.abs().flatten().topk(max(1, int(self.settings.share * change.numel()))).indices.int()


def _mean_size(a: Tensor, b: Tensor, places: Tensor) -> Tensor:
    return (b @ a).flatten().index_select(0, places).abs().mean()
