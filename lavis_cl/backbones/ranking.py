"""Answers by choosing from a list, as LAVIS's `inference_method: rank` does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lavis_cl.backbones.base import Backbone, Decoding, Fused


@dataclass
class Ranking(Decoding):
    choices: Sequence[str] = ()
    shortlist: int = 128


@torch.no_grad()
def rank(backbone: Backbone, fused: Fused, ranking: Ranking) -> list[str]:
    """The most probable choice, among the `shortlist` whose first tokens are the most probable."""
    tokens, mask = backbone.target_tokens(ranking.choices)
    ones = mask.new_ones(len(fused.mask), 1)
    first = backbone.decode_tokens(fused, ones * tokens[0, 0], ones).logits[:, 0, tokens[:, 0]]
    answers = []
    for row, listed in enumerate(first.topk(min(ranking.shortlist, len(tokens))).indices):
        rows = [row] * len(listed)
        repeated = replace(fused, states=fused.states[rows], mask=fused.mask[rows])
        losses = backbone.decode_tokens(repeated, tokens[listed], mask[listed]).cross_entropy() * mask[listed].sum(1)
        answers.append(ranking.choices[listed[losses.argmin()]])
    return answers
