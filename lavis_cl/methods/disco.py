"""DISCO (Guo et al., ICCV 2025), with a single client: the question's text weights the tasks' adapters.

    w = softmax(cos(text, anchor_i) / temperature),    and every layer adds sum_i w_i B_i A_i x

It never looks at the image, so it cannot tell apart two tasks that use the same prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lavis_cl.backbones.features import Features
from lavis_cl.datasets.conversation import Question
from lavis_cl.methods.parts.anchors import AnchoredExperts, AnchorSettings, Pairs, mixed
from lavis_cl.methods.registry import register_method


@dataclass
class DiscoSettings(AnchorSettings):
    temperature: float = 0.05


@register_method("disco")
class Disco(AnchoredExperts):
    Settings = DiscoSettings

    def embed(self, features: Features, questions: Sequence[Question]) -> list[Tensor]:
        return [self.backbone.embed_questions(questions)]

    def change(self, layer: str, pairs: Pairs, weights: Tensor, states: Tensor) -> Tensor:
        return mixed(pairs, weights, states)
