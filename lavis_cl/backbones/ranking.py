"""Answers by choosing from a list, as LAVIS's `inference_method: rank` does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lavis_cl.backbones.base import Backbone, Decoding, Encoded


@dataclass
class Ranking(Decoding):
    choices: Sequence[str] = ()
    shortlist: int = 128


@torch.no_grad()
def rank(backbone: Backbone, encoded: Encoded, ranking: Ranking) -> list[str]:
    """The most probable choice, among the `shortlist` whose first tokens are the most probable."""
    tokens, mask = backbone.target_tokens(ranking.choices)
    ones = mask.new_ones(len(encoded.mask), 1)
    first = backbone.decode_tokens(encoded, ones * tokens[0, 0], ones).logits[:, 0, tokens[:, 0]]
    answers = []
    for row, listed in enumerate(first.topk(min(ranking.shortlist, len(tokens))).indices):
        rows = [row] * len(listed)
        repeated = replace(encoded, states=encoded.states[rows], mask=encoded.mask[rows])
        losses = backbone.decode_tokens(repeated, tokens[listed], mask[listed]).cross_entropy() * mask[listed].sum(1)
        answers.append(ranking.choices[listed[losses.argmin()]])
    return answers
