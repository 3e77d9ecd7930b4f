"""BLIP-2: an image encoder, a Q-Former that turns its features into a few tokens, and T5 or OPT as the language model.

LoRA goes on the query, key and value layers of self-attention, and on the feed-forward layers. In the full-size
Q-Former, an adapter of rank 64 has 9,437,184 parameters. The Q-Former never sees the question, so an adapter there
cannot act differently for two questions about one image.

- If `pretrained` names a whole BLIP-2 of Hugging Face, that brings its own weights, sizes and tokenizer. A report
  treats it and LAVIS's weights as different backbones, so use one source for a table. The current stack loads it in
  fp32 first, which takes 16 GB for Flan-T5-XL.
- The keys are the same on both stacks, and so are the stored adapters. The current stack refuses sizes that
  transformers cannot change.
- Both stacks decode by the rules of transformers 4.26. With OPT, an answer ends at a line break, and the length
  penalty counts only the answer's tokens.

`tiny` has 2.2 million parameters, and knows only the images of `scenes`. Its pre-training leaves counts and places out
of the captions, and teaches it to write each task's questions. So on `scenes`, training is bound to help and routing
is easy, which says little about real photos. `python recipes/tiny/pretrain.py --out lavis_cl/assets/tiny` rebuilds it.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated, Any

from omegaconf import MISSING

from lavis_cl.backbones.base import BackboneSettings
from lavis_cl.backbones.weights import is_weight_file
from lavis_cl.config.roles import ADAPTERS, BINDING, RECORDED
from lavis_cl.config.settings import one_of, require


@dataclass
class Blip2Settings(BackboneSettings):
    """A subclass adds `<language>_model`, a hub name or folder, and `<language>_config`."""

    pretrained: Annotated[str, RECORDED] = MISSING
    """LAVIS's checkpoint of the Q-Former, or the Hugging Face name or folder of a whole BLIP-2."""
    vit_weights: Annotated[str, RECORDED] = ""
    """The URL or file of the image encoder's weights."""
    random_weights: Annotated[bool, BINDING] = False
    """Whether the weights are random, which serves to check memory and speed."""
    adapter_placement: Annotated[str, ADAPTERS, one_of("qformer", "language_model", "both")] = "qformer"
    """Whether the adapters go in the Q-Former, the language model or both."""
    qformer_fp32: Annotated[bool, ADAPTERS] = True
    """Whether the Q-Former and its projection stay in fp32 in a bf16 run, as in LAVIS."""
    num_query_token: Annotated[int, BINDING] = 32
    """The number of the Q-Former's queries."""
    vit_config: Annotated[dict[str, Any], BINDING] = field(default_factory=dict)
    """The image encoder's sizes, under LAVIS's names."""
    qformer_config: Annotated[dict[str, Any], BINDING] = field(default_factory=dict)
    """The Q-Former's sizes, under LAVIS's names."""

    def check_parts(self, language: str, **known_sizes: Collection[str]) -> None:
        """`known_sizes` has, for each `*_config`, the keys that the library's classes take."""
        self.check_sizes(**known_sizes)
        if not self.is_from_hub:
            self.check_patches(self.vit_config)
        is_sized = getattr(self, f"{language}_config")
        require(self.random_weights or not is_sized, f"{language}_config is for random weights; a folder has its own")
        for key in self.source_keys(language):
            require(getattr(self, key) != "", f"{key} is not set")

    @property
    def is_from_hub(self) -> bool:
        return not self.random_weights and not is_weight_file(self.pretrained)

    def source_keys(self, language: str) -> tuple[str, ...]:
        if self.is_from_hub:
            return ("pretrained",)
        return (f"{language}_model",) if self.random_weights else ("pretrained", "vit_weights", f"{language}_model")


@dataclass
class T5Settings(Blip2Settings):
    t5_model: Annotated[str, RECORDED] = ""
    """The hub name or folder of T5 and its tokenizer."""
    t5_config: Annotated[dict[str, Any], BINDING] = field(default_factory=dict)
    """Changes to T5's sizes, which need random weights."""


@dataclass
class OPTSettings(Blip2Settings):
    opt_model: Annotated[str, RECORDED] = ""
    """The hub name or folder of OPT and its tokenizer."""
    opt_config: Annotated[dict[str, Any], BINDING] = field(default_factory=dict)
    """Changes to OPT's sizes, which need random weights."""
    summary: Annotated[str, ADAPTERS, one_of("input", "output")] = "output"
    """Whether methods average OPT's input states or its output states."""
