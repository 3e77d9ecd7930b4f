"""MoE-Adapters (Yu et al., CVPR 2024), as UCo-VQA runs it: one router for all tasks, and no task label.

Bottleneck adapters stand beside each feed-forward module. A router reads the block's first token, and mixes the top k.
Where the blocks are causal, that token is the same for every sample, and the routers read the bare model's summary.

It ignores `model.lora`. On BLIP-2 it works only in the Q-Former. The original method has `freeze_top=2`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lavis_cl.backbones.base import Backbone
from lavis_cl.backbones.features import Features
from lavis_cl.backbones.uploads import upload
from lavis_cl.config.roles import ADAPTERS, TRAINING
from lavis_cl.config.settings import FRACTION, POSITIVE, require
from lavis_cl.datasets.conversation import Question
from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Answer, Batch, Loss, Method, Step, TaskData
from lavis_cl.methods.registry import register_method
from lavis_cl.seeds import draws


@dataclass
class MoEAdaptersSettings:
    experts: Annotated[int, TRAINING, POSITIVE] = 14
    """The number of experts in each block."""
    top_k: Annotated[int, TRAINING, POSITIVE] = 4
    """How many of a block's experts are mixed for each sample."""
    width: Annotated[int, TRAINING, POSITIVE] = 64
    """The hidden width of each expert."""
    scale: Annotated[float, ADAPTERS, POSITIVE] = 0.1
    """What the experts' output is multiplied by."""
    dropout: Annotated[float, TRAINING, FRACTION] = 0.1
    """The dropout inside each expert."""
    freeze_top: Annotated[int, TRAINING] = 0
    """In each block, this many of the experts that a task chose most often are frozen for good."""

    def __post_init__(self) -> None:
        require(self.top_k <= self.experts, "top_k must not be above experts")
        require(0 <= self.freeze_top <= self.experts, "freeze_top must be from 0 to experts")


class _Expert(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(size, width), nn.Linear(width, size)
        for parameter in (self.down.bias, *self.up.parameters()):
            nn.init.zeros_(parameter)


class _Block(nn.Module):
    frozen: Tensor
    chosen: Tensor  # (batch, k), of the latest call

    def __init__(self, size: int, settings: MoEAdaptersSettings) -> None:
        super().__init__()
        self.settings = settings
        self.experts: Any = nn.ModuleList(_Expert(size, settings.width) for _ in range(settings.experts))
        self.router, self.noise = (nn.Parameter(torch.zeros(size, settings.experts)) for _ in range(2))
        self.register_buffer("frozen", torch.zeros(settings.experts, dtype=torch.bool))

    def gates(self, first_token: Tensor) -> Tensor:
        """(batch, experts), zero outside the top k."""
        logits = (first_token @ self.router).float()
        if self.training:
            noise = [[rng.gauss(0, 1) for _ in self.experts] for rng in draws(len(logits)).generators()]
            logits = logits + upload(noise, logits.device) * (F.softplus(first_token @ self.noise) + 0.01)
        top, self.chosen = logits.topk(self.settings.top_k)
        return torch.zeros_like(logits).scatter(1, self.chosen, top.softmax(1))

    def forward(self, states: Tensor, gates: Tensor | None = None) -> Tensor:
        """sum_i gate_i * scale * Up_i(dropout(ReLU(Down_i(x)))), with all experts in one product."""
        # A sample's beams have a row each.
        gates = self.gates(states[:, 0]) if gates is None else gates.repeat_interleave(len(states) // len(gates), dim=0)
        downs, ups = [expert.down for expert in self.experts], [expert.up for expert in self.experts]
        hidden = F.linear(states, torch.cat([d.weight for d in downs]), torch.cat([d.bias for d in downs])).relu()
        hidden = F.dropout(hidden, self.settings.dropout, self.training)
        hidden = hidden * gates.repeat_interleave(self.settings.width, dim=1)[:, None]
        bias = gates @ torch.stack([up.bias for up in ups])
        return self.settings.scale * (F.linear(hidden, torch.cat([up.weight for up in ups], dim=1)) + bias[:, None])


@register_method("moe_adapters")
class MoEAdapters(Method):
    Settings = MoEAdaptersSettings
    settings: MoEAdaptersSettings

    def __init__(self, backbone: Backbone, settings: MoEAdaptersSettings) -> None:
        super().__init__(backbone, settings)
        self.feed_forward, self.shared = backbone.feed_forward_layers(), self.add_shared_copies()
        self.blocks: Any = nn.ModuleList(
            _Block(backbone.layer_sizes(first)[0], settings) for first, _ in self.feed_forward
        )
        self.usage = torch.zeros(len(self.blocks), settings.experts, dtype=torch.long)  # within the current task

    def begin_task(self, task: TaskData) -> Sequence[Record]:
        self.usage.zero_()
        for block in self.blocks:
            for expert, is_frozen in zip(block.experts, block.frozen.tolist(), strict=True):
                expert.requires_grad_(not is_frozen)
        return task.records

    def loss(self, batch: Batch) -> Loss:
        with self._adapted(batch.features, batch.questions):
            answer = self.answer_loss(self.shared, batch)
        return Loss([torch.stack([block.chosen for block in self.blocks]).flatten(1).cpu()], answer=answer)

    def after_step(self, step: Step) -> None:
        self.usage += F.one_hot(torch.cat(step.notes, dim=1), self.settings.experts).sum(1)

    def end_task(self, task: TaskData) -> dict[str, Any]:
        for block, counts in zip(self.blocks, self.usage, strict=True):
            block.frozen[counts.topk(self.settings.freeze_top).indices] = True
        return {"expert_usage": self.usage.tolist()}

    def answer(self, features: Features, questions: Sequence[Question]) -> list[Answer]:
        with self._adapted(features, questions):
            return [Answer(text) for text in self.answer_with(self.shared, features, questions)]

    def export_state(self) -> dict[str, Any]:
        return {"usage": self.usage}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.usage = state["usage"]

    def _adapted(self, features: Features, questions: Sequence[Question]) -> AbstractContextManager[None]:
        branches = list(self.blocks)
        if self.backbone.blocks_are_causal:
            with torch.no_grad():
                summary = self.backbone.summarize(self.backbone.encode_questions(features, questions)).whole
            normed = F.layer_norm(summary, summary.shape[1:])
            branches = [partial(block, gates=block.gates(normed)) for block in self.blocks]
        return self.backbone.parallel_adapters(dict(zip(self.feed_forward, branches, strict=True)))
