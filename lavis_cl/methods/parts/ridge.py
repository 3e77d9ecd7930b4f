"""A router in closed form: ridge regression from a question's hashed words to its task, with tasks weighted evenly.

    W = (sum_t X_t' X_t / n_t + penalty I)^-1 [mean(X_1), ..., mean(X_T)]

Each task adds its terms once, so it needs no old question and cannot forget.
"""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import linalg, sparse, special

from lavis_cl.methods.parts.router import words

BUCKETS = 4096
OPENING_WORDS = 5
_UNIT = 2**40  # sums are whole multiples of its inverse, so that their order changes no bit


def hashed_words(questions: Sequence[str], buckets: int = BUCKETS) -> Any:
    """(questions, buckets), sparse: 1 for each word and each opening. The empty opening serves as the intercept."""
    rows = []
    for own in map(words, questions):
        openings = (" ".join(["^", *own[:length]]) for length in range(OPENING_WORDS + 1))
        rows.append(sorted({zlib.crc32(text.encode()) % buckets for text in (*own, *openings)}))
    columns, starts = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    return sparse.csr_array((np.ones(len(columns)), columns, starts), shape=(len(rows), buckets))


class RidgeRouter:
    """It works on the CPU in float64, whatever the model's device and precision."""

    def __init__(self, penalty: float, temperature: float) -> None:
        self._penalty, self._temperature = penalty, temperature
        self._gram = sparse.csr_array((BUCKETS, BUCKETS), dtype=np.int64)  # its upper triangle
        self._means = np.zeros((0, BUCKETS))

    def learn(self, questions: Sequence[str]) -> None:
        """Adds a task."""
        features = hashed_words(questions)
        pairs = sparse.csr_array(sparse.triu(features.T @ features))
        self._gram = self._gram + (pairs * (_UNIT / len(questions))).rint().astype(np.int64)
        self._means = np.vstack([self._means, pairs.diagonal() / len(questions)])
        vars(self).pop("_solution", None)

    @cached_property
    def _solution(self) -> np.ndarray:
        """(BUCKETS, tasks). A bucket that no question has filled has weight 0, and is left out of the system."""
        used, weights = np.flatnonzero(self._gram.diagonal()), np.zeros(self._means.T.shape)
        system = self._gram[used][:, used].toarray() / _UNIT + self._penalty * np.eye(len(used))
        weights[used] = linalg.cho_solve(linalg.cho_factor(system), self._means.T[used])
        return weights

    def scores(self, questions: Sequence[str]) -> np.ndarray:
        """(questions, tasks): about 1 for a question's own task and 0 for the others."""
        return hashed_words(questions) @ self._solution

    def probabilities(self, questions: Sequence[str]) -> np.ndarray:
        return special.softmax(self.scores(questions) / self._temperature, axis=1)

    def route(self, questions: Sequence[str]) -> list[int]:
        return self.scores(questions).argmax(1).tolist()

    def export_state(self) -> dict[str, torch.Tensor]:
        gram = self._gram.tocoo()
        places = gram.row.astype(np.int32) * BUCKETS + gram.col.astype(np.int32)
        order = places.argsort()
        arrays = {"ridge_places": places[order], "ridge_sums": gram.data[order], "ridge_means": self._means}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def restore_state(self, state: dict[str, Any]) -> None:
        places, sums, self._means = (state[f"ridge_{name}"].numpy() for name in ("places", "sums", "means"))
        self._gram = sparse.csr_array((sums, np.divmod(places, BUCKETS)), shape=(BUCKETS, BUCKETS))
        vars(self).pop("_solution", None)
