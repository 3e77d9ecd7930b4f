"""How far apart two methods are on the same questions and seeds, with a confidence interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from lavis_cl.metrics.predictions import error_of_mean, standard_error

LEVEL = 0.95


class Interval(NamedTuple):
    mean: float
    low: float | None
    high: float | None


def paired_interval(by_task: Sequence[np.ndarray]) -> Interval:
    """Of the mean over tasks, in points. Each task has its differences of scores, as (pairs of runs, questions).

    The margins for the sample of questions and for the runs add as squares. Chance in single answers is in both, so the
    interval errs on the wide side. One pair of runs has no margin for the runs.
    """
    by_run = 100 * np.mean([differences.mean(1) for differences in by_task], axis=0)
    mean, runs = float(by_run.mean()), len(by_run)
    if (error := error_of_mean([standard_error(differences.mean(0).tolist()) for differences in by_task])) is None:
        return Interval(mean, None, None)
    margin = stats.norm.interval(LEVEL)[1] * error
    if runs > 1:
        margin = math.hypot(margin, stats.t.interval(LEVEL, runs - 1)[1] * stats.sem(by_run))
    return Interval(mean, float(mean - margin), float(mean + margin))
