"""A model's answers to the test questions, with the confidence of all that it generated on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isclose

from lavis_cl.methods.base import Batch
from lavis_cl.runners.continual import ContinualRunner
from lavis_cl.runners.scoring import predict


@dataclass
class Probe:
    """Texts alone would miss most faults, since a small change of the weights seldom changes an answer."""

    answers: dict[str, tuple[str, str | None]]  # by question id: the text and the expert
    log_probs: list[float]  # sorted

    def matches(self, other: "Probe") -> bool:
        if self.answers != other.answers or len(self.log_probs) != len(other.log_probs):
            return False
        return all(isclose(a, b, abs_tol=1e-4) for a, b in zip(self.log_probs, other.log_probs, strict=True))


def all_questions(runner: ContinualRunner) -> Batch:
    """The test questions of all tasks, in one batch."""
    parts = runner.benchmark.splits["test"].values()
    first, *others = (next(runner.sources["eval"].load(part.images, [part.records])) for part in parts)
    return sum(others, first)


def relabelled(batch: Batch, task: str) -> Batch:
    return Batch(batch.features, [replace(record, task=task, answers=("",)) for record in batch.records])


def probe(runner: ContinualRunner, batches: Sequence[Batch] = (), expert: int | None = None) -> Probe:
    with runner.model.backbone.recording() as generated:
        lines = [p for batch in batches or [all_questions(runner)] for p in predict(runner.model, batch, expert)]
    return Probe({p.id: (p.prediction, p.expert) for p in lines}, sorted(one.log_prob for one in generated))
