"""CL-MoE (Huai et al., CVPR 2025), from its description: the released code neither merges experts nor routes by task.

Each adapted layer holds n small LoRA experts, mixed per token by a gate. After a task, each expert keeps a share of its
earlier weights that depends on which tasks use it. In testing, the gate is blended with the mean gate of the task
whose questions lie nearest.

It ignores `model.lora`. On BLIP-2 its gates are by default in the Q-Former, where they never see the question.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lavis_cl.backbones.base import Backbone
from lavis_cl.backbones.features import Features
from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import FRACTION, POSITIVE, require
from lavis_cl.datasets.conversation import Question
from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Batch, TaskData
from lavis_cl.methods.experts import Experts
from lavis_cl.methods.parts.lora_mixture import LoraMixture, MixtureSettings
from lavis_cl.methods.registry import register_method


@dataclass
class CLMoESettings(MixtureSettings):
    rank: int = 64
    alpha: float = 128.0
    top_k: Annotated[int, TRAINING, POSITIVE] = 2
    """A task counts as using this many experts, those with its largest mean gates."""
    gamma: Annotated[float, TRAINING, FRACTION] = 0.7
    """The share of its old weights that an expert keeps if the new task shares it with an old one. An expert that only
    the new task uses keeps 1 - gamma."""
    beta: Annotated[float, TRAINING, FRACTION] = 0.5
    """The share of a token's own gate in testing. The rest is the mean gate of the nearest task."""
    profile_samples: Annotated[int, TRAINING, POSITIVE] = 1000
    """How many samples give a task's mean gate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.top_k <= self.experts, "top_k must not be above experts")


@register_method("cl_moe")
class CLMoE(Experts, LoraMixture):
    has_experts = False  # its tasks share the experts, and differ only in their gates
    Settings = CLMoESettings
    settings: CLMoESettings
    profiles: Tensor  # (tasks, layers, experts): the mean gates
    anchors: Tensor  # (tasks, width): the mean embedding of the questions

    def __init__(self, backbone: Backbone, settings: CLMoESettings) -> None:
        super().__init__(backbone, settings)
        self.register_buffer("profiles", torch.zeros(0, len(self.layer_names), settings.experts))
        self.register_buffer("anchors", torch.zeros(0, backbone.width))

    def add_task(self, name: str) -> None:
        super().add_task(name)
        self.profiles, self.anchors = F.pad(self.profiles, (0, 0, 0, 0, 0, 1)), F.pad(self.anchors, (0, 0, 0, 1))

    def begin_task(self, task: TaskData) -> Sequence[Record]:
        self.before = [(layer.a.detach().clone(), layer.b.detach().clone()) for layer in self.layers]
        return task.records

    @torch.no_grad()
    def end_task(self, task: TaskData) -> dict[str, Any]:
        records = random.sample(task.records, min(len(task.records), self.settings.profile_samples))
        self.profiles[-1] = torch.stack(task.map(self._mean_gates, records, "profiling the gates")).mean(0)
        parts = torch.arange(len(task.records)).split(1024)
        sums = (self.backbone.embed_questions([task.records[i].question for i in part]).sum(0) for part in parts)
        self.anchors[-1] = sum(sums) / len(task.records)
        if not self.is_first_task:
            for layer, before, keep in zip(self.layers, self.before, self._shares_to_keep(), strict=True):
                for now, old in zip((layer.a, layer.b), before, strict=True):
                    now.lerp_(old, keep[:, None, None])
        return {}

    def route(self, questions: Sequence[str]) -> list[int]:
        distances = (self.backbone.embed_questions(questions)[:, None] - self.anchors).norm(dim=-1)
        return distances.argmin(1).tolist()

    def answer_as(self, expert: int, features: Features, questions: Sequence[Question]) -> list[str]:
        profile = self.profiles[expert]  # zero while its task is validated
        with self._adapted(profile if profile.any() else None):
            return self.answer_with(self.shared, features, questions)

    def _mean_gates(self, batch: Batch) -> list[Tensor]:
        """(layers, experts) per sample. One at a time, or padding would count."""
        means = []
        for row in range(len(batch)):
            with self._adapted():
                self.predict(self.shared, batch[[row]])
            means.append(torch.stack([layer.gate.flatten(0, -2).mean(0) for layer in self.layers]).cpu())
        return means

    def _shares_to_keep(self) -> Tensor:
        """(layers, experts): gamma if the new task shares the expert, 1 - gamma if it alone uses it, and else 1."""
        top = self.profiles.topk(self.settings.top_k).indices
        uses = torch.zeros_like(self.profiles, dtype=torch.bool).scatter(-1, top, True)
        gamma = self.settings.gamma
        return torch.where(uses[-1], torch.where(uses[:-1].any(0), gamma, 1 - gamma), 1.0)
