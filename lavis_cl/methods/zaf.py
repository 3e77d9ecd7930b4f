"""ZAF (Gao et al., NeurIPS 2024): keeps the model's predictions on unlabelled outside data stable.

L = CE(current) + strength * total variation(average, working), on outside images paired with unrelated outside
questions. The average answers each pair, and both adapters are compared on that answer's tokens.
"""

import random
from dataclasses import dataclass

import torch

from lavis_cl.methods.base import Batch, Loss
from lavis_cl.methods.parts.losses import SELF_LABELLING, total_variation
from lavis_cl.methods.parts.momentum import AVERAGE, Averaged, MomentumSettings
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER
from lavis_cl.settings import require_not_negative


@dataclass
class ZAFSettings(MomentumSettings):
    strength: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_not_negative(self, "strength")


@register_method("zaf")
class ZAF(Averaged):
    Settings = ZAFSettings
    settings: ZAFSettings
    needs_unlabelled = True

    def loss(self, batch: Batch) -> Loss:
        if self.is_first_task:
            return super().loss(batch)
        features = self.task.load(random.choices(self.task.unlabelled, k=len(batch))).features
        questions = [sample.record.question for sample in random.choices(self.task.unlabelled, k=len(batch))]
        with torch.no_grad(), self.using(AVERAGE):
            teacher = self.backbone.search(self.backbone.fuse_questions(features, questions), SELF_LABELLING)
        with self.using(ADAPTER):
            fused = self.backbone.fuse_questions(features, questions)
            student = self.backbone.decode_tokens(fused, teacher.targets, teacher.mask)
        return super().loss(batch) + Loss(stability=self.settings.strength * total_variation(teacher, student))
