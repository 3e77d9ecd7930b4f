"""MoELoRA, from CoIN (Chen et al., NeurIPS 2024): a fixed set of LoRA experts that all tasks share.

    y = W x + (alpha / rank) * sum_n softmax(G x)_n B_n A_n x,    for each token and adapted layer

There is no top-k, no balancing loss and no freezing.

It ignores `model.lora`, and its defaults are CoIN's. MCITlib uses 6 experts with rank 18 on UCIT, and 5 with rank 35
on MLLM-DCL, with `alpha` at twice the rank.
"""

from collections.abc import Sequence

from lavis_cl.backbones.features import Features
from lavis_cl.datasets.conversation import Question
from lavis_cl.methods.base import Answer
from lavis_cl.methods.parts.lora_mixture import LoraMixture, MixtureSettings
from lavis_cl.methods.registry import register_method


@register_method("moe_lora")
class MoELora(LoraMixture):
    Settings = MixtureSettings

    def answer(self, features: Features, questions: Sequence[Question]) -> list[Answer]:
        with self._adapted():
            return [Answer(text) for text in self.answer_with(self.shared, features, questions)]
