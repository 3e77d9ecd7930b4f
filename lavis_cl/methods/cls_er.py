"""CLS-ER (Arani et al., ICLR 2022): replay with two moving averages of the weights, a plastic and a stable one.

L = CE(current and replayed together) + strength * MSE(logits, an average's logits) on the replayed samples. For each
of those, the teacher is the average that gives the true answer the higher probability. The stable one answers.
"""

import logging
import random
from dataclasses import dataclass
from typing import Annotated, Any

import torch

from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import FRACTION, NOT_NEGATIVE, POSITIVE
from lavis_cl.methods.base import Batch, Loss, Step
from lavis_cl.methods.parts.losses import squared_error
from lavis_cl.methods.parts.replay import Replay, ReplaySettings
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER

PLASTIC, STABLE = "plastic", "stable"
logger = logging.getLogger(__name__)


@dataclass
class CLSERSettings(ReplaySettings):
    strength: Annotated[float, TRAINING, NOT_NEGATIVE] = 0.1
    plastic_decay: Annotated[float, TRAINING, FRACTION] = 0.999
    stable_decay: Annotated[float, TRAINING, FRACTION] = 0.999
    plastic_rate: Annotated[float, TRAINING, FRACTION] = 0.9  # the chance that a step updates this average
    stable_rate: Annotated[float, TRAINING, FRACTION, POSITIVE] = 0.7


@register_method("cls_er")
class CLSER(Replay):
    Settings = CLSERSettings
    settings: CLSERSettings
    copies = (PLASTIC, STABLE)
    answers_with = STABLE
    steps = 0  # over all tasks

    def loss(self, batch: Batch) -> Loss:
        if not self.memory:
            return super().loss(batch)
        old = self.recall(batch)
        with torch.no_grad():
            plastic, stable = self.predict(PLASTIC, old), self.predict(STABLE, old)
            # Both score the same tokens, so their means rank them as their sums of log-probabilities do.
            prefers_stable = stable.cross_entropy() < plastic.cross_entropy()
            teacher = torch.where(prefers_stable[:, None, None], stable.logits, plastic.logits)
        replayed = self.predict(ADAPTER, old)
        count = len(batch) + len(old)
        return Loss(
            answer=batch.cross_entropy(self.predict(ADAPTER, batch)).sum() / count,
            replay=old.cross_entropy(replayed).sum() / count,
            consistency=self.settings.strength * squared_error(teacher, replayed.logits, replayed.mask),
        )

    def after_step(self, step: Step) -> None:
        self.offer(step.records)
        self.steps += 1
        if self.steps == 1 and self.settings.stable_decay ** (self.settings.stable_rate * step.total) > 0.9:
            logger.warning("In tasks of %d steps the stable average lags far behind; lower stable_decay.", step.total)
        for average, rate, decay in (
            (PLASTIC, self.settings.plastic_rate, self.settings.plastic_decay),
            (STABLE, self.settings.stable_rate, self.settings.stable_decay),
        ):
            if random.random() < rate:
                self.backbone.adapters.blend(average, ADAPTER, keep=min(1 - 1 / (self.steps + 1), decay))

    def export_state(self) -> dict[str, Any]:
        return super().export_state() | {"steps": self.steps}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.steps = state["steps"]
