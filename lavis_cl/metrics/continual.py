"""Summaries of an accuracy matrix R, where R[i][j] is the accuracy on task j after training task i, for j <= i."""

from collections.abc import Iterable, Sequence
from statistics import fmean

Matrix = Sequence[Sequence[float]]
METRICS = ("ap", "af", "faa", "caa", "ffm", "bwt", "gain", "mft", "mfn", "maa")


def mean_or_none(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None


def _columns(matrix: Matrix) -> list[list[float]]:
    """Each task's accuracies, from the row in which it was learned."""
    return [[row[task] for row in matrix if task < len(row)] for task in range(len(matrix[-1]))]


def forgetting(matrix: Matrix, count_last_row: bool = False) -> list[float]:
    """For each task before the last row, its best accuracy minus its final one."""
    return [max(own if count_last_row else own[:-1]) - own[-1] for own in _columns(matrix) if len(own) > 1]


def summarize_row(row: Sequence[float], zero_shot: Sequence[float]) -> dict[str, float | None]:
    """The metrics that need only the final accuracies. The others are `None`."""
    final = dict.fromkeys(("ap", "faa", "mfn"), fmean(row))
    return dict.fromkeys(METRICS) | final | {"gain": fmean(row) - fmean(zero_shot)}


def summarize(matrix: Matrix, zero_shot: Sequence[float]) -> dict[str, float | None]:
    """AP and AF as in VQACL; FAA, CAA and FFM as in ZAF; MFT, MFN and MAA as in MCITlib; BWT as in GEM, over T - 1."""
    return summarize_row(matrix[-1], zero_shot) | {
        "af": mean_or_none(forgetting(matrix)),
        "caa": fmean(map(fmean, matrix)),
        "maa": fmean(map(fmean, matrix)),
        "mft": fmean(own[0] for own in _columns(matrix)),
        "ffm": mean_or_none(forgetting(matrix, count_last_row=True)),
        "bwt": mean_or_none(own[-1] - own[0] for own in _columns(matrix) if len(own) > 1),
    }


def forward_transfer(full_matrix: Matrix, zero_shot: Sequence[float]) -> float | None:
    """As in GEM: the mean, over all tasks but the first, of the accuracy just before learning it less the zero-shot."""
    return mean_or_none(full_matrix[task - 1][task] - zero_shot[task] for task in range(1, len(full_matrix)))
