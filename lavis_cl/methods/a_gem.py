"""Averaged gradient episodic memory (Chaudhry et al., ICLR 2019).

The buffer is never trained on. It only gives a reference gradient r. Where the task's gradient g would raise the
buffer's loss, it loses its part along r (the paper's equation 11):

    g <- g - (g'r / r'r) r    if g'r < 0

The paper steps with plain SGD. Here AdamW rescales the result, so a step can still raise the buffer's loss.
"""

from typing import Any

import torch
from torch import Tensor

from lavis_cl.methods.base import Batch, Gradients, GradientsOf, Loss, TaskData
from lavis_cl.methods.parts.replay import Replay, ReplaySettings
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER


def dot(first: Gradients, second: Gradients) -> Tensor:
    return torch.stack([(gradient * second[weight]).sum() for weight, gradient in first.items()]).sum()


@register_method("a_gem")
class AGEM(Replay):
    Settings = ReplaySettings

    def adjust_gradients(self, gradients: Gradients, gradients_of: GradientsOf) -> Gradients:
        if not self.memory:
            return gradients
        reference = gradients_of(self.replay_loss)
        along = dot(gradients, reference).clamp(max=0) / dot(reference, reference).clamp(min=1e-30)
        return {weight: gradient - along * reference[weight] for weight, gradient in gradients.items()}

    def replay_loss(self, batch: Batch) -> Loss:
        old, weight = self.replay_batch(batch)
        return Loss(replay=weight * self.answer_loss(ADAPTER, old))

    def end_task(self, task: TaskData) -> dict[str, Any]:
        self.add_by_quota(task)
        return {}
