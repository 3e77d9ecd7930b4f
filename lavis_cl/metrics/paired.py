"""How far apart two methods are on the same questions and seeds, with a confidence interval."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

LEVEL = 0.95


class Differences(NamedTuple):
    """Of the scores on one task."""

    scores: np.ndarray  # (pairs of runs, questions)
    images: Sequence[str]  # per question


class Interval(NamedTuple):
    mean: float
    low: float | None
    high: float | None


def paired_interval(tasks: Sequence[Differences]) -> Interval:
    """Of the mean over tasks, in points. The margins for the sample of images and for the runs add as squares."""
    by_run = 100 * np.mean([task.scores.mean(1) for task in tasks], axis=0)
    mean, runs = float(by_run.mean()), len(by_run)
    if any(len(set(task.images)) < 2 for task in tasks):
        return Interval(mean, None, None)
    shares = _shares_by_image(tasks)
    margin = _student(len(shares)) * 100 * math.hypot(*shares)
    if runs > 1:
        margin = math.hypot(margin, _student(runs) * stats.sem(by_run))
    return Interval(mean, mean - margin, mean + margin)


def _shares_by_image(tasks: Sequence[Differences]) -> list[float]:
    """How far each image pulls the mean. Its questions are not independent, within a task or across tasks."""
    shares: dict[str, float] = defaultdict(float)
    for task in tasks:
        values, images = task.scores.mean(0), len(set(task.images))
        scale = math.sqrt(images / (images - 1)) / len(values) / len(tasks)
        for image, deviation in zip(task.images, values - values.mean(), strict=True):
            shares[image] += scale * deviation
    return list(shares.values())


def _student(count: int) -> float:
    return float(stats.t.interval(LEVEL, count - 1)[1])
