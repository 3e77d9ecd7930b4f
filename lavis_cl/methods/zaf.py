"""ZAF (Gao et al., NeurIPS 2024): keeps the model's predictions on unlabelled outside data stable.

    L = CE(current) + strength * total variation(average, working)

The second term is on outside images, paired with unrelated outside questions. The average answers each pair, and both
adapters are compared on that answer's tokens. Name the outside data in the benchmark's section:

    unlabelled: {name: uco_gqa, root: /data/gqa}

It takes any keys of that benchmark, and by default 3,000 questions of each task. Photos on which the run is scored are
left out. Between GQA and VQA v2, that needs Visual Genome's `image_data.json` in either folder.
"""

from dataclasses import dataclass
from typing import Annotated

import torch

from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import NOT_NEGATIVE
from lavis_cl.methods.base import Batch, Loss
from lavis_cl.methods.parts.losses import SELF_LABELLING, total_variation
from lavis_cl.methods.parts.momentum import AVERAGE, Averaged, MomentumSettings
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER


@dataclass
class ZAFSettings(MomentumSettings):
    strength: Annotated[float, TRAINING, NOT_NEGATIVE] = 1.0
    """The weight of the loss that keeps predictions on unlabelled data stable."""


@register_method("zaf")
class ZAF(Averaged):
    Settings = ZAFSettings
    settings: ZAFSettings
    needs_unlabelled = True

    def loss(self, batch: Batch) -> Loss:
        if self.is_first_task:
            return super().loss(batch)
        features = self.task.load(batch.choose(self.task.unlabelled)).features
        questions = [sample.record.full_question for sample in batch.choose(self.task.unlabelled)]
        with torch.no_grad(), self.using(AVERAGE):
            teacher = self.backbone.generate_logits(self.backbone.encode_questions(features, questions), SELF_LABELLING)
        with self.using(ADAPTER):
            encoded = self.backbone.encode_questions(features, questions)
            student = self.backbone.decode_tokens(encoded, teacher.targets, teacher.mask)
        return super().loss(batch) + Loss(stability=self.settings.strength * total_variation(teacher, student))
