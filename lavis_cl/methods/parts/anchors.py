"""What HiDe and DISCO share: w = softmax(a sample's mean cosine with each task's anchors / temperature).

Each task trains an adapter alone, and keeps the mean features of its samples as anchors. The papers take the features
from CLIP. Ours are the backbone's own frozen ones.
"""

import random
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lavis_cl.backbones.base import Backbone
from lavis_cl.backbones.features import Features
from lavis_cl.backbones.ranking import Ranking
from lavis_cl.config.roles import SCORING, TRAINING
from lavis_cl.config.settings import POSITIVE
from lavis_cl.datasets.conversation import Question
from lavis_cl.methods.base import Answer, Batch, TaskData
from lavis_cl.methods.experts import Experts
from lavis_cl.methods.parts.task_adapters import TaskAdapters

Pairs = Sequence[tuple[Tensor, Tensor]]  # each task's A and B, of one layer


@dataclass
class AnchorSettings:
    temperature: Annotated[float, SCORING, POSITIVE] = 0.1
    """The temperature of the softmax that turns cosine similarities into the adapters' weights."""
    anchor_samples: Annotated[int, TRAINING, POSITIVE] = 20_000
    """How many samples of each task give its anchors."""


def mixed(pairs: Pairs, weights: Tensor, states: Tensor) -> Tensor:
    """sum_i w_i B_i A_i x. `weights` is (samples, tasks), and each sample has an equal run of the rows of `states`."""
    a, b = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], dim=1)
    hidden = F.linear(states.to(a.dtype), a)
    by_sample = hidden.reshape(len(weights), -1, len(pairs), len(a) // len(pairs)) * weights[:, None, :, None]
    return F.linear(by_sample.view_as(hidden), b)


class AnchoredExperts(Experts, TaskAdapters):
    settings: AnchorSettings

    def __init__(self, backbone: Backbone, settings: AnchorSettings) -> None:
        super().__init__(backbone, settings)
        self.require_lora()
        self.shared = self.add_shared_copies()
        self.anchors: list[Tensor] = []  # for each kind of feature, (tasks, its width)

    @abstractmethod
    def embed(self, features: Features, questions: Sequence[Question]) -> list[Tensor]:
        """Each kind of feature, (batch, its width)."""

    @abstractmethod
    def change(self, layer: str, pairs: Pairs, weights: Tensor, states: Tensor) -> Tensor:
        """What the adapters add to this layer's output, before LoRA's scale."""

    def end_task(self, task: TaskData) -> dict[str, Any]:
        def sums(batch: Batch) -> list[list[Tensor]]:
            return [[kind.sum(0).cpu() for kind in self.embed(batch.features, batch.questions)]]

        records = random.sample(task.records, min(len(task.records), self.settings.anchor_samples))
        by_kind = zip(*task.map(sums, records, "finding the anchors"), strict=True)
        means = [torch.stack(kind).sum(0, keepdim=True) / len(records) for kind in by_kind]
        self.anchors = [torch.cat(pair) for pair in zip(self.anchors, means, strict=True)] if self.anchors else means
        return {}

    def weights(self, features: Features, questions: Sequence[Question]) -> Tensor:
        """(batch, tasks)"""
        kinds = zip(self.embed(features, questions), self.anchors, strict=True)
        cosines = [F.cosine_similarity(own[:, None], anchors.to(own), dim=-1) for own, anchors in kinds]
        return (torch.stack(cosines).mean(0) / self.settings.temperature).softmax(1)

    def answer(self, features: Features, questions: Sequence[Question]) -> list[Answer]:
        weights = self.weights(features, questions)
        texts, (largest, experts) = self._answer_mixed(weights, features, questions), weights.max(1)
        return [Answer(t, e, confidence=w) for t, e, w in zip(texts, experts.tolist(), largest.tolist(), strict=True)]

    def answer_as(self, expert: int, features: Features, questions: Sequence[Question]) -> list[str]:
        """As if the anchors had given that task all the weight."""
        weights = torch.eye(len(self.tasks), device=self.backbone.device)[[expert] * len(questions)]
        return self._answer_mixed(weights, features, questions)

    def _answer_mixed(self, weights: Tensor, features: Features, questions: Sequence[Question]) -> list[str]:
        if len(questions) > 1 and (isinstance(self.decoding, Ranking) or not self.backbone.adapted_layers_see_rows):
            return [self._answer_mixed(weights[[row]], features[[row]], [q])[0] for row, q in enumerate(questions)]

        def branch(layer: str, pairs: Pairs, states: Tensor) -> Tensor:
            return self.backbone.settings.lora.scale * self.change(layer, pairs, weights, states)

        branches: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {
            (layer, layer): partial(branch, layer, pairs) for layer, pairs in self.factors().items()
        }
        with self.backbone.parallel_adapters(branches):
            return self.answer_with(self.shared, features, questions)

    def export_state(self) -> dict[str, Any]:
        return {f"anchors_{index}": anchors for index, anchors in enumerate(self.anchors)}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.anchors = [state[key] for key in sorted(state)]
