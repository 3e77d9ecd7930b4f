"""A router that goes by what the image shows and what the question means, and declines what belongs to no task.

An image is the mean of its frozen features. A question is the mean of the bare backbone's states when it reads the
question alone. Of each task the router keeps two Gaussians, of its distinct images and of its distinct questions, each
with the distances of its own vectors under cross-validation. Those say how far a new image or wording usually lies.

    1. A task is a candidate if the image is like its own, or nearly so and the question is a typical one of the task.
    2. If the image is like those of one task alone, any wording will do. If it is like those of several, or there is no
       image, the image says nothing, and the question must be like those of a candidate.
    3. The nearest candidate answers, by the tasks' mean covariances: linear discriminant analysis.

A task's Gaussians depend on its own data alone. So the order of the tasks changes nothing, and one can be forgotten.

They come from up to 5,000 images and questions, and take at most 2.5 MB. They are not private: with few samples, a
covariance reveals much about its vectors. The defaults were chosen on held-out training questions.
"""

import heapq
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from scipy import special

from lavis_cl.backbones.base import Backbone
from lavis_cl.backbones.features import Features, converted, stack, unstack
from lavis_cl.config.roles import SCORING
from lavis_cl.config.settings import BELOW_ONE, POSITIVE
from lavis_cl.datasets.conversation import Question, text_of
from lavis_cl.datasets.records import NO_IMAGE
from lavis_cl.methods.base import Batch, TaskData
from lavis_cl.methods.experts import Route
from lavis_cl.methods.routers.base import Router, questions_of
from lavis_cl.methods.routers.gaussian import FOLDS, Gaussian, stored_gaussians, unit_vectors
from lavis_cl.seeds import stable_hash

MOST_VECTORS = 5000  # of a task's images, and of its questions
SHRINKAGE = 0.3
IMAGE_QUANTILE = 0.9  # a higher one would follow a task's few odd images, and let in everyday photos
NEARLY = 2.0  # times the limit on images
ROUNDING = 1e-4  # the most that bf16 puts between two readings of one image or question
TEMPERATURE = 10.0  # of the confidence, which never changes the choice


@dataclass
class Declining:
    give_away: Annotated[float | None, SCORING, BELOW_ONE] = 0.01
    """The share of a task's own new wordings that may be declined. With null, nothing is ever declined."""
    image_margin: Annotated[float, SCORING, POSITIVE] = 1.35
    """An image is like a task's within this multiple of the distance that holds 90% of the task's own. Lower it if
    other photos reach an expert, and raise it if a task's own are declined."""
    trust_images: Annotated[bool, SCORING] = True
    """Whether a task's kind of image excuses an unfamiliar question. If not, it must be like the chosen task's."""


def plain(question: Question) -> str:
    """Case, spacing and the last mark tell data sets apart, and say nothing of the meaning."""
    return " ".join(text_of(question).lower().split()).rstrip("?.! ") or "?"


@torch.no_grad()
def describe_images(backbone: Backbone, features: Features) -> np.ndarray:
    """(images, width), with zeros where a sample has no image."""
    return unit_vectors(backbone.embed_images(features).float().cpu().numpy())


@torch.no_grad()
def describe_questions(backbone: Backbone, features: Features, questions: Sequence[Question]) -> np.ndarray:
    """(questions, width). `features` only give the shape of a blank image, for a backbone that needs an image."""
    texts = [plain(question) for question in questions]
    distinct = list(dict.fromkeys(texts))
    blank = _blank_image(backbone, features)
    with backbone.adapters.use():
        states = backbone.summarize(backbone.encode_prompts(blank[[0] * len(distinct)], distinct)).question
    return unit_vectors(states.float().cpu().numpy())[[distinct.index(text) for text in texts]]


def _blank_image(backbone: Backbone, like: Features) -> Features:
    """A batch of one, which is the same whatever images `like` holds."""
    if backbone.chats and backbone.own_processor:
        return backbone.encode_images(stack([backbone.own_processor(None)]))
    first = unstack(like)[0]
    if backbone.reads_regions:  # whose number differs from image to image
        first = converted(first, lambda regions: regions[:1])
    return stack([converted(first, torch.zeros_like)])


def fitted(vectors: np.ndarray) -> Gaussian:
    """From distinct vectors, so that what is held out is always new to the rest."""
    gaussian = Gaussian.of(vectors, SHRINKAGE)
    if len(vectors) == 1:
        return gaussian
    folds = np.arange(len(vectors)) % FOLDS
    return gaussian.with_held_out(
        [Gaussian.of(vectors[folds != n], SHRINKAGE).residuals(vectors[folds == n]) for n in set(folds)]
    )


def extended(earlier: Gaussian, vectors: np.ndarray) -> Gaussian:
    """A vector that is nearer than any held-out one was is taken to be among the earlier ones, and is not added."""
    nearest = max(earlier.held_out[0], ROUNDING) if len(earlier.held_out) else ROUNDING
    new = vectors[earlier.residuals(vectors) > nearest] if len(vectors) else vectors
    return earlier.extended(new, np.arange(len(new)) % FOLDS, Gaussian.residuals) if len(new) else earlier


def limit(gaussian: Gaussian, quantile: float, otherwise: float) -> float:
    """A quantile of the held-out distances. A task with one image, or one question, has none."""
    if not len(gaussian.held_out):
        return otherwise
    return max(float(np.quantile(gaussian.held_out, quantile, method="higher")), ROUNDING)


@dataclass(frozen=True)
class _Task:
    images: Gaussian
    questions: Gaussian
    has_text_only: bool  # whether some of its questions have no image


class SemanticRouter(Router):
    """Beyond the backbone's passes, it works on the CPU in float64, whatever the model's device and precision."""

    sees_images = True
    _backbone: Backbone

    def __init__(self, backbone: Backbone, declining: Declining) -> None:
        super().__init__()
        self.__dict__["_backbone"] = backbone  # not a submodule: its weights are no part of the router's state
        self._declining = declining
        self._set_tasks([])

    def learn(self, task: TaskData) -> None:
        self.add(*self._describe(task))

    def learn_more(self, task: TaskData, earlier: _Task) -> None:
        images, questions = self._describe(task)
        is_image = images.any(1)
        if earlier.images.mean.any() or not is_image.any():
            all_images = extended(earlier.images, images[is_image])
        else:  # it had no image so far
            all_images = fitted(images[is_image])
        has_text_only = earlier.has_text_only or not is_image.all()
        self._set_tasks([*self._tasks, _Task(all_images, extended(earlier.questions, questions), has_text_only)])

    def _describe(self, task: TaskData) -> tuple[np.ndarray, np.ndarray]:
        def of_images(batch: Batch) -> list[np.ndarray]:
            return list(describe_images(self._backbone, batch.features))

        def of_questions(batch: Batch) -> list[np.ndarray]:
            return list(describe_questions(self._backbone, batch.features, batch.questions))

        by_image = {task.sample(record).image.sha256: record for record in task.records if record.image != NO_IMAGE}
        with_images = [by_image[image] for image in _chosen(by_image)]
        with_images += [record for record in task.records if record.image == NO_IMAGE][:1]
        texts = _chosen({plain(question) for record in task.records for question in questions_of(record)})
        # The questions are read without their images. All name the same one, so that no other has to be loaded.
        with_questions = [replace(with_images[0], question=text) for text in texts]
        images = task.map(of_images, with_images, "describing the images to the router")
        questions = task.map(of_questions, with_questions, "describing the questions to the router")
        return np.stack(images), np.stack(questions)

    def add(self, images: np.ndarray, questions: np.ndarray) -> None:
        """Adds a task, from the vectors of its distinct images and of its distinct questions."""
        is_image = images.any(1)
        real = images[is_image] if is_image.any() else images[:1]
        self._set_tasks([*self._tasks, _Task(fitted(real), fitted(questions), has_text_only=not is_image.all())])

    def forget(self, expert: int) -> _Task:
        forgotten = self._tasks[expert]
        self._set_tasks([task for task in self._tasks if task is not forgotten])
        return forgotten

    def route(self, features: Features, questions: Sequence[Question]) -> list[Route]:
        def describe(rows: list[int]) -> np.ndarray:
            return describe_questions(self._backbone, features, [questions[row] for row in rows])

        return self.route_described(describe_images(self._backbone, features), describe)

    def route_described(self, images: np.ndarray, describe: Callable[[list[int]], np.ndarray]) -> list[Route]:
        """`describe` gives the vectors of the questions in some rows. It takes a pass of the backbone, so it is only
        asked for the rows that the image does not settle."""
        has_image = images.any(1)
        candidates, is_near = self._by_image(images)  # both are (samples, tasks)
        is_trusted = (candidates.sum(1) == 1) & has_image & self._declining.trust_images
        costs = self._costs("images", images) * has_image[:, None]

        fits = np.zeros_like(candidates)
        rows = np.flatnonzero(is_near.any(1) & ~(is_trusted & (is_near.sum(1) == 1))).tolist()
        if rows:
            questions = describe(rows)
            is_typical, is_like = self._by_question(questions)
            candidates[rows] |= is_near[rows] & is_typical
            fits[rows] = candidates[rows] & is_like
            costs[rows] += self._costs("questions", questions)

        candidates[~candidates.any(1)] = True  # a declined sample still names the nearest expert
        probabilities = special.softmax(np.where(candidates, -costs / (2 * TEMPERATURE), -np.inf), axis=1)
        experts = probabilities.argmax(1)
        if self._declining.give_away is None:
            is_accepted = np.ones(len(images), dtype=bool)
        elif self._declining.trust_images:
            is_accepted = is_trusted | fits.any(1)
        else:
            is_accepted = fits[np.arange(len(images)), experts]
        found = zip(experts.tolist(), probabilities.max(1).tolist(), is_accepted.tolist(), strict=True)
        return [Route(expert, confidence, declined=not accepted) for expert, confidence, accepted in found]

    def export_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"router_text_only": [task.has_text_only for task in self._tasks]}
        for index, task in enumerate(self._tasks):
            state |= task.images.as_tensors(f"router_images/{index}")
            state |= task.questions.as_tensors(f"router_questions/{index}")
        return state

    def restore_state(self, state: dict[str, Any]) -> None:
        images = stored_gaussians(state, "router_images", SHRINKAGE)
        questions = stored_gaussians(state, "router_questions", SHRINKAGE)
        self._set_tasks([_Task(*parts) for parts in zip(images, questions, state["router_text_only"], strict=True)])

    def _set_tasks(self, tasks: list[_Task]) -> None:
        self._tasks = tasks
        self._pooled: dict[str, Gaussian] = {}  # worked out when first needed, and never stored

    def _by_image(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each image is like each task's, and whether it is at least nearly so."""
        tasks, margin = [task.images for task in self._tasks], self._declining.image_margin
        distances = _residuals(tasks, images)
        is_like = distances <= [margin * limit(task, IMAGE_QUANTILE, ROUNDING) for task in tasks]
        is_near = distances <= [NEARLY * margin * limit(task, IMAGE_QUANTILE, np.inf) for task in tasks]
        for found in (is_like, is_near):
            found[~images.any(1)] = [task.has_text_only for task in self._tasks]
        if self._declining.give_away is None:  # some expert has to answer, and the question helps to choose it
            is_like[~is_like.any(1)] = True
        return is_like, is_near | is_like

    def _by_question(self, questions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each question is nearer to each task than half of its new wordings, and than the farthest ones."""
        tasks, kept = [task.questions for task in self._tasks], 1 - (self._declining.give_away or 0)
        distances = _residuals(tasks, questions)
        is_typical = distances <= [limit(task, 0.5, ROUNDING) for task in tasks]
        for_one_wording = np.inf if self._declining.trust_images else ROUNDING
        return is_typical, distances <= [limit(task, kept, for_one_wording) for task in tasks]

    def _costs(self, kind: Literal["images", "questions"], vectors: np.ndarray) -> np.ndarray:
        """(vectors, tasks): the Mahalanobis distance from each task's mean, under the tasks' mean covariance."""
        tasks = [getattr(task, kind) for task in self._tasks]
        if kind not in self._pooled:
            self._pooled[kind] = Gaussian.pooled(tasks)
        return np.stack([self._pooled[kind].mahalanobis(vectors - task.mean) for task in tasks], axis=1)


def _residuals(tasks: Sequence[Gaussian], vectors: np.ndarray) -> np.ndarray:
    return np.stack([task.residuals(vectors) for task in tasks], axis=1)


def _chosen(keys: Collection[str]) -> list[str]:
    """In an order that follows from their content, so that the order of a file's rows changes nothing."""
    return heapq.nsmallest(MOST_VECTORS, keys, key=stable_hash)
