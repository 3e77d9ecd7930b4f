"""A router that sees the image and the question's words, and declines a sample that is like none it has learned.

A sample is x = [the image's mean feature, the question's hashed words], each part scaled to length 1. Of a task, the
router keeps the mean m and the covariance C of its samples, and their distances, which give a threshold.

    Choosing:   ridge regression from x to the task, with tasks weighted evenly
    Declining:  (x - m)' (C + shrinkage)^-1 (x - m) is above the chosen task's threshold

It declines most rewordings of a task's questions, which the semantic router does not.
"""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import linalg, special

from lavis_cl.backbones.base import Backbone
from lavis_cl.backbones.features import Features
from lavis_cl.datasets.conversation import Question
from lavis_cl.datasets.identity import record_hash
from lavis_cl.methods.base import Batch, TaskData
from lavis_cl.methods.experts import Route
from lavis_cl.methods.routers.base import Router
from lavis_cl.methods.routers.gaussian import FOLDS, Gaussian, stored_gaussians, unit_length, unit_vectors
from lavis_cl.methods.routers.words import hashed_words
from lavis_cl.seeds import stable_hash

TEXT_WIDTH = 1024
MOST_SAMPLES = 20_000  # of a task
PENALTY, TEMPERATURE, SHRINKAGE = 0.01, 0.1, 0.5


def describe(images: np.ndarray, questions: Sequence[str]) -> np.ndarray:
    """(samples, width), from the images' mean features."""
    return np.hstack([unit_vectors(images), unit_length(hashed_words(questions, TEXT_WIDTH).toarray())])


def _folds(images: Sequence[str]) -> np.ndarray:
    units = images if len(set(images)) > 1 else [str(row) for row in range(len(images))]
    fold_of = {unit: n % FOLDS for n, unit in enumerate(sorted(set(units), key=stable_hash))}
    return np.array([fold_of[unit] for unit in units])


class OpenRouter(Router):
    """It works on the CPU in float64, whatever the model's device and precision."""

    sees_images = True
    _backbone: Backbone

    def __init__(self, backbone: Backbone, give_away: float | None) -> None:
        """`give_away` is the share of a task's own samples that it may decline. With `None` it declines nothing."""
        super().__init__()
        self.__dict__["_backbone"] = backbone  # not a submodule: its weights are no part of the router's state
        self._give_away = give_away
        self._tasks: list[Gaussian] = []
        self._weights: np.ndarray | None = None  # solved when they are first needed

    def learn(self, task: TaskData) -> None:
        self.add(*self._describe(task))

    def learn_more(self, task: TaskData, earlier: Gaussian) -> None:
        samples, images = self._describe(task)
        self._tasks.append(earlier.extended(samples, _folds(images), Gaussian.mahalanobis))
        self._weights = None

    def _describe(self, task: TaskData) -> tuple[np.ndarray, list[str]]:
        def embed(batch: Batch) -> list[np.ndarray]:
            return list(self._images(batch.features))

        turns = (turn for record in task.records for turn in record.turn_by_turn())
        records = heapq.nsmallest(MOST_SAMPLES, turns, key=lambda r: record_hash(r, task.sample(r).image.sha256))
        images = np.stack(task.map(embed, records, "describing the task to the router"))
        questions = [self._backbone.clean_question(record.question) for record in records]
        return describe(images, questions), [task.sample(r).image.sha256 if r.image else r.question for r in records]

    def add(self, samples: np.ndarray, images: Sequence[str]) -> None:
        """Adds a task. Its threshold comes from samples that are held out by image, as a test's will be new too."""
        learned = Gaussian.of(samples, SHRINKAGE)
        if len(samples) > 1:
            folds = _folds(images)
            learned = learned.with_held_out(
                [Gaussian.of(samples[folds != n], SHRINKAGE).mahalanobis(samples[folds == n]) for n in set(folds)]
            )
        self._tasks.append(learned)
        self._weights = None

    def forget(self, expert: int) -> Gaussian:
        self._weights = None
        return self._tasks.pop(expert)

    def route(self, features: Features, questions: Sequence[Question]) -> list[Route]:
        texts = [self._backbone.clean_question(question) for question in questions]
        return self.route_described(describe(self._images(features), texts))

    def route_described(self, samples: np.ndarray) -> list[Route]:
        if self._weights is None:
            self._weights = self._solve()
        probabilities = special.softmax(samples @ self._weights / TEMPERATURE, axis=1)
        experts, is_far = probabilities.argmax(1), np.zeros(len(samples), dtype=bool)
        for expert in np.unique(experts):
            task = self._tasks[expert]
            is_far[experts == expert] = task.mahalanobis(samples[experts == expert]) > self._threshold(task)
        rows = zip(experts.tolist(), probabilities.max(1).tolist(), is_far.tolist(), strict=True)
        return [Route(*row) for row in rows]

    def export_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for index, task in enumerate(self._tasks):
            state |= task.as_tensors(f"open_router/{index}")
        return state

    def restore_state(self, state: dict[str, Any]) -> None:
        self._tasks = stored_gaussians(state, "open_router", SHRINKAGE)
        self._weights = None

    def _solve(self) -> np.ndarray:
        """(width, tasks). The sum is taken in an order of its own, so that the tasks' order changes no bit."""
        ordered = sorted(self._tasks, key=lambda task: task.mean.tobytes())
        gram = sum(task.covariance + np.outer(task.mean, task.mean) for task in ordered)
        factor = linalg.cho_factor(gram + PENALTY * np.eye(len(ordered[0].mean)))
        return np.stack([linalg.cho_solve(factor, task.mean) for task in self._tasks], axis=1)

    def _threshold(self, task: Gaussian) -> float:
        if self._give_away is None or not len(task.held_out):
            return np.inf
        return float(np.quantile(task.held_out, 1 - self._give_away, method="higher"))

    @torch.no_grad()
    def _images(self, features: Features) -> np.ndarray:
        return self._backbone.embed_images(features).cpu().numpy()
