"""Distances between two models' predictions for the same tokens: means over positions, then over samples."""

import torch.nn.functional as F
from torch import Tensor

from lavis_cl.backbones.base import Decoding, TokenLogits, masked_mean

SELF_LABELLING = Decoding(num_beams=1, max_new_tokens=10)  # how a teacher answers a pair that has no answer


def kl_divergence(teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
    """(..., classes) -> (...): KL(softmax(teacher / T) || softmax(student / T)), with no factor T²."""
    ours, theirs = (F.log_softmax(logits.float() / temperature, dim=-1) for logits in (student, teacher))
    return F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)


def distillation(teacher: TokenLogits, student: TokenLogits, temperature: float = 1.0) -> Tensor:
    return masked_mean(kl_divergence(teacher.logits, student.logits, temperature), student.mask).mean()


def total_variation(teacher: TokenLogits, student: TokenLogits) -> Tensor:
    """Half the L1 distance between the two distributions."""
    gaps = (teacher.logits.float().softmax(-1) - student.logits.float().softmax(-1)).abs()
    return masked_mean(gaps.sum(-1) / 2, student.mask).mean()


def squared_error(wanted: Tensor, logits: Tensor, mask: Tensor) -> Tensor:
    """Of raw logits, (batch, positions, entries), as a mean over the entries too."""
    return masked_mean((logits.float() - wanted.float()).square().mean(-1), mask).mean()
