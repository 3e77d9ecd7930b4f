"""The method of VQACL (Zhang et al., CVPR 2023): replay, with prototypes as sample-invariant features.

A table holds a prototype of the encoded question states per task, and one of the visual states per object category.
The nearest of each is given to the decoder too, in training and in testing, and is found without any label.

Visual prototypes need a backbone other than BLIP, and a benchmark that reads `ImgId_cate_map.json`. Otherwise the
method uses question prototypes alone. The replayed batch gets an optimiser update of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lavis_cl.backbones.base import Backbone, Encoded
from lavis_cl.backbones.features import Features
from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import FRACTION
from lavis_cl.datasets.conversation import Question
from lavis_cl.methods.base import Answer, Batch, Loss, Step, TaskData
from lavis_cl.methods.parts.replay import Replay, ReplaySettings
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER

CATEGORIES = 80


@dataclass
class VQACLSettings(ReplaySettings):
    question_momentum: Annotated[float, TRAINING, FRACTION] = 0.5
    """The share of its value that an old task's question prototype keeps at an update."""
    visual_momentum: Annotated[float, TRAINING, FRACTION] = 0.3
    """The share of its value that an object category's prototype keeps at an update."""


class _SampleStates(NamedTuple):
    task: int
    question: Tensor
    category: int | None
    visual: Tensor | None


@register_method("vqacl")
class VQACL(Replay):
    Settings = VQACLSettings
    settings: VQACLSettings
    question_prototypes: Tensor  # (tasks, width); a class not seen yet has a row of zeros
    visual_prototypes: Tensor  # (categories, width)

    def __init__(self, backbone: Backbone, settings: VQACLSettings) -> None:
        super().__init__(backbone, settings)
        self.register_buffer("question_prototypes", torch.zeros(0, backbone.width))
        self.register_buffer("visual_prototypes", torch.zeros(CATEGORIES, backbone.width))

    def add_task(self, name: str) -> None:
        super().add_task(name)
        self.question_prototypes = F.pad(self.question_prototypes, (0, 0, 0, 1))

    def updates(self) -> list[Callable[[Batch], Loss]]:
        return [self.loss, self.replay_loss] if self.memory else [self.loss]

    def loss(self, batch: Batch) -> Loss:
        """Retrieves from the tables as the previous step left them, so that no sample's loss depends on its batch."""
        with self.using(ADAPTER):
            encoded = self.backbone.encode_questions(batch.features, batch.questions)
            means = self._means(encoded)
            # Copies, since pickling a row for the other ranks would send its whole batch.
            questions, visuals = ([] if p is None else [row.clone() for row in p.cpu()] for p in means)
            notes = [
                _SampleStates(self.tasks.index(r.task), questions[row], r.category, visuals[row] if visuals else None)
                for row, r in enumerate(batch.records)
            ]
            predicted = self.backbone.decode(self._with_prototypes(encoded, means), batch.targets)
        return Loss(notes, answer=batch.cross_entropy(predicted).mean())

    def replay_loss(self, batch: Batch) -> Loss:
        old, weight = self.replay_batch(batch, same_group=True)
        loss = self.loss(old)
        return Loss(loss.notes if weight else [], replay=weight * loss.total)

    def after_step(self, step: Step) -> None:
        for is_current in (True, False):  # the step's two updates
            self._update([note for note in step.notes if (note.task == len(self.tasks) - 1) == is_current])

    def end_task(self, task: TaskData) -> dict[str, Any]:
        self.add_by_quota(task)
        return {}

    def answer(self, features: Features, questions: Sequence[Question]) -> list[Answer]:
        with self.using(ADAPTER):
            encoded = self.backbone.encode_questions(features, questions)
            texts = self.answer_from(self._with_prototypes(encoded, self._means(encoded)))
        return [Answer(text) for text in texts]

    @torch.no_grad()
    def _means(self, encoded: Encoded) -> tuple[Tensor, Tensor | None]:
        """Of the question's states and of the visual ones. BLIP has none of the latter."""
        summary = self.backbone.summarize(encoded)
        return summary.question, summary.image

    def _with_prototypes(self, encoded: Encoded, means: Sequence[Tensor | None]) -> Encoded:
        for mean, table in zip(means, (self.question_prototypes, self.visual_prototypes), strict=True):
            known = table[table.any(1)]
            if mean is not None and len(known):
                nearest = F.cosine_similarity(mean.tanh()[:, None], known.tanh()[None], dim=-1).argmax(1)
                encoded = self.backbone.extend(encoded, known[nearest])
        return encoded

    def _update(self, notes: Sequence[_SampleStates]) -> None:
        """Only the classes in `notes` move. The released code lets the others decay to zero."""
        questions, visuals = self.question_prototypes, self.visual_prototypes
        for task in {note.task for note in notes}:
            keep = self.settings.question_momentum if task < len(self.tasks) - 1 else 0.0
            _move(questions[task], [note.question for note in notes if note.task == task], keep)
        for category in {note.category for note in notes} - {None}:
            states = [note.visual for note in notes if note.category == category and note.visual is not None]
            if states:
                _move(visuals[category], states, self.settings.visual_momentum)


def _move(prototype: Tensor, states: list[Tensor], keep: float) -> None:
    prototype.lerp_(torch.stack(states).mean(0).to(prototype), 1 - keep if prototype.any() else 1.0)
