"""BLIP: an image encoder, a question encoder and an answer decoder. LoRA goes on the last two.

To adapt the same layers as "Re-evaluating Continual VQA", turn on `adapt_image_encoder`, `adapt_all_layers` and
`train_answer_head`. Each adapter then holds its own copy of the head, which takes 96 MB.

With the model type `base`, expect a zero-shot accuracy near 0, since its decoder has never read the question encoder.
Unlike LAVIS's `BlipVQA`, ours masks the question's padding when it generates, so that an answer does not depend on its
batch.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

from omegaconf import MISSING

from lavis_cl.backbones.base import BackboneSettings
from lavis_cl.config.roles import ADAPTERS, BINDING, RECORDED


@dataclass
class BlipSettings(BackboneSettings):
    pretrained: Annotated[str, RECORDED] = MISSING
    """A Hugging Face name or folder, or a LAVIS checkpoint's URL or file."""
    tokenizer: Annotated[str, RECORDED] = MISSING
    """The tokenizer's hub name or folder."""
    adapt_image_encoder: Annotated[bool, ADAPTERS] = False
    """Whether the image encoder takes LoRA too, so that its features cannot be cached."""
    adapt_all_layers: Annotated[bool, ADAPTERS] = False
    """Whether cross-attention, attention outputs and embeddings take LoRA too, as in ZAF."""
    train_answer_head: Annotated[bool, ADAPTERS] = False
    """Whether the answer head trains in the first task, as in MaDQ."""
    vit_config: Annotated[dict[str, Any], BINDING] = field(default_factory=dict)
    """The image encoder's sizes, under LAVIS's names."""
    med_config: Annotated[dict[str, Any], BINDING] = field(default_factory=dict)
    """The sizes of the text encoder and decoder, under LAVIS's names."""
