"""HiDe-LLaVA (Guo et al., ACL 2025): the last block routes between the tasks' adapters, and the others merge them.

    w = softmax((cos(image, image anchor_i) + cos(text, text anchor_i)) / 2 / temperature)
    Last block:    sum_i w_i B_i A_i x
    Other blocks:  (sum_i B_i)(sum_i A_i) x, or sum_i B_i A_i x without cross_terms

The default merges as the authors' code does.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from lavis_cl.backbones.base import Backbone
from lavis_cl.backbones.features import Features
from lavis_cl.config.roles import SCORING
from lavis_cl.datasets.conversation import Question
from lavis_cl.methods.parts.anchors import AnchoredExperts, AnchorSettings, Pairs, mixed
from lavis_cl.methods.registry import register_method


@dataclass
class HiDeSettings(AnchorSettings):
    cross_terms: Annotated[bool, SCORING] = True
    """Whether merging sums the A and the B matrices separately, as the authors' code does."""


@register_method("hide")
class HiDe(AnchoredExperts):
    Settings = HiDeSettings
    settings: HiDeSettings

    def __init__(self, backbone: Backbone, settings: HiDeSettings) -> None:
        super().__init__(backbone, settings)
        last = backbone.adapter_layers()[-1]
        up_to_number = re.match(r".*?\.\d+\.", last)
        self.last_block = up_to_number[0] if up_to_number else last

    def embed(self, features: Features, questions: Sequence[Question]) -> list[Tensor]:
        return [self.backbone.embed_images(features), self.backbone.embed_questions(questions)]

    def change(self, layer: str, pairs: Pairs, weights: Tensor, states: Tensor) -> Tensor:
        if layer.startswith(self.last_block):
            return mixed(pairs, weights, states)
        if self.settings.cross_terms:
            a, b = (torch.stack(factors).sum(0) for factors in zip(*pairs, strict=True))
            pairs = [(a, b)]
        return mixed(pairs, weights.new_ones(1, len(pairs)), states)
