"""O-LoRA (Wang et al., Findings of EMNLP 2023): each task's LoRA is kept orthogonal to the earlier, frozen ones.

    L = CE + orthogonality * sum_layers sum_{i<t} |A_i A_t'|_1 + size_penalty * sum_layers (|A_t|_2 + |B_t|_2)

The first norm sums absolute entries, as the authors' code does. The sum of all tasks' adapters answers.

The penalty grows with the number of layers and with the rank. MCITlib gives it the weight 0.05.
"""

from dataclasses import dataclass
from typing import Annotated

import torch

from lavis_cl.backbones.base import Backbone
from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import NOT_NEGATIVE
from lavis_cl.methods.base import Batch, Loss
from lavis_cl.methods.layered_lora import LayeredLora
from lavis_cl.methods.registry import register_method


@dataclass
class OLoraSettings:
    orthogonality: Annotated[float, TRAINING, NOT_NEGATIVE] = 0.5
    """The weight of the penalty on the overlap of the new A matrices with the earlier ones."""
    size_penalty: Annotated[float, TRAINING, NOT_NEGATIVE] = 0.0
    """The weight of a penalty on the new matrices' norms."""
    train_alone: Annotated[bool, TRAINING] = False
    """Whether the earlier adapters are switched off in training, as MCITlib does."""


@register_method("o_lora")
class OLora(LayeredLora):
    Settings = OLoraSettings
    settings: OLoraSettings

    def __init__(self, backbone: Backbone, settings: OLoraSettings) -> None:
        super().__init__(backbone, settings)
        self.require_lora()

    @property
    def active_in_training(self) -> list[str]:
        return self.task_adapters[-1:] if self.settings.train_alone else self.task_adapters

    def loss(self, batch: Batch) -> Loss:
        loss, layers = super().loss(batch), self.factors().values()
        with torch.autocast(self.backbone.device.type, enabled=False):
            if not self.is_first_task:
                overlaps = [(torch.cat([a for a, _ in old]) @ new[0].T).abs().sum() for *old, new in layers]
                loss += Loss(orthogonality=self.settings.orthogonality * torch.stack(overlaps).sum())
            if self.settings.size_penalty:
                sizes = [factor.norm() for *_, new in layers for factor in new]
                loss += Loss(size=self.settings.size_penalty * torch.stack(sizes).sum())
        return loss
