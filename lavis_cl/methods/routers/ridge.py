"""A router in closed form: ridge regression from a question's hashed words to its task, with tasks weighted evenly.

    W = (sum_t X_t' X_t / n_t + penalty I)^-1 [mean(X_1), ..., mean(X_T)]

X_t has a row for each of task t's n_t questions. Each task adds its terms to the sums once, so it needs no old
question and cannot forget.

A question is its words and its openings of up to five words, hashed to 4,096 places. The sums cannot exceed 101 MB,
and reveal which hashed words occurred together. The defaults gave the lowest log-loss on held-out training questions
of VQA v2 and GQA. The probabilities are calibrated only for questions of the learned tasks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy import linalg, sparse, special

from lavis_cl.backbones.features import Features
from lavis_cl.datasets.conversation import Question, text_of
from lavis_cl.methods.base import TaskData
from lavis_cl.methods.experts import Route
from lavis_cl.methods.routers.base import Router, questions_of
from lavis_cl.methods.routers.words import hashed_words

BUCKETS = 4096
_UNIT = 2**40  # sums are whole multiples of its inverse, so that their order changes no bit


class RidgeRouter(Router):
    """It works on the CPU in float64, whatever the model's device and precision."""

    def __init__(self, penalty: float, temperature: float, clean: Callable[[Question], str] = text_of) -> None:
        """`clean` gives a question as the experts read it."""
        super().__init__()
        self._penalty, self._temperature, self._clean = penalty, temperature, clean
        self._gram = sparse.csr_array((BUCKETS, BUCKETS), dtype=np.int64)  # its upper triangle
        self._means = np.zeros((0, BUCKETS))
        self._weights: np.ndarray | None = None  # solved when they are first needed

    def learn(self, task: TaskData) -> None:
        self.add([self._clean(question) for record in task.records for question in questions_of(record)])

    def add(self, questions: Sequence[str]) -> None:
        """Adds a task."""
        features = hashed_words(questions, BUCKETS)
        pairs = sparse.csr_array(sparse.triu(features.T @ features))
        self._gram = self._gram + (pairs * (_UNIT / len(questions))).rint().astype(np.int64)
        self._means = np.vstack([self._means, pairs.diagonal() / len(questions)])
        self._weights = None

    def _solve(self) -> np.ndarray:
        """(BUCKETS, tasks). A bucket that no question has filled has weight 0, and is left out of the system."""
        used, weights = np.flatnonzero(self._gram.diagonal()), np.zeros(self._means.T.shape)
        system = self._gram[used][:, used].toarray() / _UNIT + self._penalty * np.eye(len(used))
        weights[used] = linalg.cho_solve(linalg.cho_factor(system), self._means.T[used])
        return weights

    def scores(self, questions: Sequence[str]) -> np.ndarray:
        """(questions, tasks): about 1 for a question's own task and 0 for the others."""
        if self._weights is None:
            self._weights = self._solve()
        return hashed_words(questions, BUCKETS) @ self._weights

    def probabilities(self, questions: Sequence[str]) -> np.ndarray:
        return special.softmax(self.scores(questions) / self._temperature, axis=1)

    def route(self, features: Features, questions: Sequence[Question]) -> list[Route]:
        probabilities = self.probabilities([self._clean(question) for question in questions])
        return [Route(int(row.argmax()), float(row.max())) for row in probabilities]

    def export_state(self) -> dict[str, torch.Tensor]:
        gram = self._gram.tocoo()
        places = gram.row.astype(np.int32) * BUCKETS + gram.col.astype(np.int32)
        order = places.argsort()
        arrays = {"ridge_places": places[order], "ridge_sums": gram.data[order], "ridge_means": self._means}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def restore_state(self, state: dict[str, Any]) -> None:
        places, sums, self._means = (state[f"ridge_{name}"].numpy() for name in ("places", "sums", "means"))
        self._gram = sparse.csr_array((sums, np.divmod(places, BUCKETS)), shape=(BUCKETS, BUCKETS))
        self._weights = None
