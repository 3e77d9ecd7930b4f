"""A model's answers to the test questions, with the confidence of all that it generated on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isclose
from typing import Any
from unittest.mock import patch

from lavis_cl.backbones.base import Generation
from lavis_cl.methods.base import Batch
from lavis_cl.runners.continual import RunnerContinual


@dataclass
class Probe:
    """Texts alone would miss most faults, since a small change of the weights seldom changes an answer."""

    answers: dict[str, tuple[str, str | None]]  # by question id: the text and the expert
    log_probs: list[float]  # sorted

    def matches(self, other: "Probe") -> bool:
        if self.answers != other.answers or len(self.log_probs) != len(other.log_probs):
            return False
        return all(isclose(a, b, abs_tol=1e-4) for a, b in zip(self.log_probs, other.log_probs, strict=True))


def all_questions(runner: RunnerContinual) -> Batch:
    """The test questions of all tasks, in one batch."""
    parts = runner.datasets.splits["test"].values()
    first, *others = (next(runner.sources["eval"].load(part.images, [part.records])) for part in parts)
    return sum(others, first)


def relabelled(batch: Batch, task: str) -> Batch:
    return Batch(batch.features, [replace(record, task=task, answers=("",)) for record in batch.records])


def probe(runner: RunnerContinual, batches: Sequence[Batch] = (), expert: int | None = None) -> Probe:
    backbone, generate = runner.model.backbone, runner.model.backbone.generate
    generated: list[Generation] = []

    def recording(*arguments: Any, **keywords: Any) -> list[Generation]:
        generated.extend(found := generate(*arguments, **keywords))
        return found

    def write(*arguments: Any, **keywords: Any) -> list[str]:
        return [one.text for one in recording(*arguments, **keywords)]

    with patch.multiple(backbone, generate=recording, write=write):
        asked = batches or [all_questions(runner)]
        lines = [p for batch in asked for p in runner.task.valid_step(runner.model, batch, expert)]
    return Probe({p.id: (p.prediction, p.expert) for p in lines}, sorted(one.log_prob for one in generated))
