"""CLS-ER (Arani et al., ICLR 2022): replay with two moving averages of the weights, a plastic and a stable one.

    L = CE(current and replayed together) + strength * MSE(logits, an average's logits) on the replayed samples

For each replayed sample, the teacher is the average that gives the true answer the higher probability. The stable
average answers in testing. A task of n steps has the decay min(0.999, 1 - 5/n), since the published 0.999 would hardly
move an average in a short task. At step s of the run, any decay is at most 1 - 1/(s+1).
"""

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
PUBLISHED_DECAY = 0.999
TURNOVERS = 5  # how often a task's steps renew an average whose decay is not set, at least


@dataclass
class CLSERSettings(ReplaySettings):
    strength: Annotated[float, TRAINING, NOT_NEGATIVE] = 0.1
    """The weight of the loss that matches an average's logits on the replayed samples."""
    plastic_decay: Annotated[float | None, TRAINING, FRACTION] = None
    """The share of its old value that the plastic average keeps. By default it follows the task's length."""
    stable_decay: Annotated[float | None, TRAINING, FRACTION] = None
    """The share of its old value that the stable average keeps. By default it follows the task's length."""
    plastic_rate: Annotated[float, TRAINING, FRACTION] = 0.9
    """The chance that a step updates the plastic average."""
    stable_rate: Annotated[float, TRAINING, FRACTION, POSITIVE] = 0.7
    """The chance that a step updates the stable average."""


def decay_for(steps: int) -> float:
    """The published decay suits tasks of many thousand steps. In a shorter one the averages would hardly move."""
    return min(PUBLISHED_DECAY, max(0.0, 1 - TURNOVERS / steps))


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
        old, weight = self.replay_batch(batch)
        with torch.no_grad():
            plastic, stable = self.predict(PLASTIC, old), self.predict(STABLE, old)
            # Both score the same tokens, so their means rank them as their sums of log-probabilities do.
            prefers_stable = stable.cross_entropy() < plastic.cross_entropy()
            teacher = torch.where(prefers_stable[:, None, None], stable.logits, plastic.logits)
        replayed = self.predict(ADAPTER, old)
        share = self.replayed_share(batch)
        return Loss(
            answer=(1 - share) * self.answer_loss(ADAPTER, batch),
            replay=share * weight * old.cross_entropy(replayed).mean(),
            consistency=self.settings.strength * weight * squared_error(teacher, replayed.logits, replayed.mask),
        )

    def after_step(self, step: Step) -> None:
        self.add_to_reservoir(step.records)
        self.steps += 1
        for average, rate, decay in (
            (PLASTIC, self.settings.plastic_rate, self.settings.plastic_decay),
            (STABLE, self.settings.stable_rate, self.settings.stable_decay),
        ):
            if random.random() < rate:
                keep = decay_for(step.total) if decay is None else decay
                self.backbone.adapters.blend(average, ADAPTER, keep=min(1 - 1 / (self.steps + 1), keep))

    def export_state(self) -> dict[str, Any]:
        return super().export_state() | {"steps": self.steps}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.steps = state["steps"]
