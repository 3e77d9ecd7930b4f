"""Standard errors and confidence intervals, with the questions about one image as one cluster.

Questions about one image tend to be right or wrong together. So for n questions on G images, we add up each image's
deviations from the task's mean:

    standard error = sqrt(G / (G - 1) * sum of the squares of those totals) / n

Two methods are compared in pairs of runs that have the same seed and task order. The choice of test images gives a
margin a, and the variation between the pairs a margin b, each from Student's t:

    95% interval = mean difference ± sqrt(a² + b²)

With several pairs, the chance in single answers enters both margins, so the interval tends to be too wide. With one
pair, it says nothing about other seeds. No interval is corrected for the number of tasks.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel
from scipy.special import stdtrit

from lavis_cl.metrics.predictions import Prediction

LEVEL = 0.95
ByTask = Mapping[str, Sequence[Prediction]]


class TaskScores(NamedTuple):
    """The scores of several runs on one task, or the differences between the scores of pairs of runs."""

    scores: np.ndarray  # (runs, questions)
    clusters: Sequence[Hashable]  # per question

    @classmethod
    def of(cls, runs: Sequence[Sequence[Prediction]]) -> "TaskScores":
        """The runs answered the same questions, in any order."""
        ordered = [sorted(lines, key=lambda line: line.id) for lines in runs]
        scores = np.array([[line.score for line in lines] for lines in ordered])
        return cls(scores, [line.cluster for line in ordered[0]])

    def minus(self, other: "TaskScores") -> "TaskScores":
        return TaskScores(self.scores - other.scores, self.clusters)


class Interval(NamedTuple):
    mean: float
    low: float | None
    high: float | None


class Gain(BaseModel):
    """In points, of one set of answers over another to the same questions."""

    mean: Interval  # over the tasks
    by_task: dict[str, Interval]


def gain(runs: Sequence[ByTask], others: Sequence[ByTask]) -> Gain:
    """Each run is paired with the other at its place. It covers the tasks that all the others have."""
    differences = {
        task: TaskScores.of([run[task] for run in runs]).minus(TaskScores.of([other[task] for other in others]))
        for task in others[0]
        if all(task in other for other in others)
    }
    by_task = {task: paired_interval([of_task]) for task, of_task in differences.items()}
    return Gain(mean=paired_interval(list(differences.values())), by_task=by_task)


def standard_error(tasks: Sequence[TaskScores]) -> float | None:
    """Of the mean over tasks, in points, from the sample of images. A task with a single image has none.

    The runs share their questions, so each question counts once, with its mean score. An image's questions are not
    independent, within a task or across tasks, so their pulls on the mean are added before they are squared.
    """
    pulls: dict[Hashable, float] = defaultdict(float)
    for task in tasks:
        values, clusters = task.scores.mean(0), len(set(task.clusters))
        if clusters < 2:
            return None
        scale = math.sqrt(clusters / (clusters - 1)) / len(values) / len(tasks)
        for cluster, deviation in zip(task.clusters, values - values.mean(), strict=True):
            pulls[cluster] += scale * deviation
    return 100 * math.hypot(*pulls.values())


def paired_interval(differences: Sequence[TaskScores]) -> Interval:
    """Of the mean over tasks, in points. The margins for the sample of images and for the runs add as squares."""
    by_run = 100 * np.mean([task.scores.mean(1) for task in differences], axis=0)
    mean, runs = float(by_run.mean()), len(by_run)
    error = standard_error(differences)
    if error is None:
        return Interval(mean, None, None)
    clusters = {cluster for task in differences for cluster in task.clusters}
    margin = _student(len(clusters)) * error
    if runs > 1:
        margin = math.hypot(margin, _student(runs) * by_run.std(ddof=1) / math.sqrt(runs))
    return Interval(mean, mean - margin, mean + margin)


def _student(count: int) -> float:
    return float(stdtrit(count - 1, (1 + LEVEL) / 2))
