"""Summaries of an accuracy matrix R, where R[i][j] is the accuracy on task j after training task i, for j <= i."""

from collections.abc import Sequence
from statistics import fmean

Matrix = Sequence[Sequence[float]]
METRICS = ("ap", "af", "faa", "caa", "ffm")


def _forgetting(matrix: Matrix, peak_rows: Matrix) -> float | None:
    """The mean, over all tasks but the last, of the best accuracy in `peak_rows` minus the final one."""
    if len(matrix) < 2:
        return None
    return fmean(max(row[task] for row in peak_rows[task:]) - matrix[-1][task] for task in range(len(matrix) - 1))


def summarize(matrix: Matrix) -> dict[str, float | None]:
    """AP and AF as in VQACL; FAA, CAA and FFM as in ZAF. AF's peak leaves out the last row, so AF can be negative."""
    final = fmean(matrix[-1])
    return {
        "ap": final,
        "af": _forgetting(matrix, peak_rows=matrix[:-1]),
        "faa": final,
        "caa": fmean(map(fmean, matrix)),
        "ffm": _forgetting(matrix, peak_rows=matrix),
    }
