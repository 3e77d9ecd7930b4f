"""BLIP-2 with transformers' OPT."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, GPT2TokenizerFast, OPTConfig, OPTForCausalLM

from lavis_cl.backbones.base import Encoded
from lavis_cl.backbones.blip2.opt import Blip2WithOPT, padded_left
from lavis_cl.backbones.blip2.settings import OPTSettings
from lavis_cl.backbones.search import search
from lavis_cl.backbones.transformers.blip2 import TransformersBlip2
from lavis_cl.backbones.transformers.caches import cache_arguments
from lavis_cl.backbones.transformers.lavis_layout import VISION_SIZES


@dataclass
class Blip2OPTSettings(OPTSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_parts("opt", **VISION_SIZES, opt_config=OPTConfig().to_dict())


class _Decoder:
    """The start token stands for the prompt, which is read in the first step, before a sample has several beams."""

    def __init__(self, opt: Any, prompt: Encoded) -> None:
        self._opt, self._prompt, self._mask = opt, prompt.states, prompt.mask
        self._cache = DynamicCache()
        self._arguments = cache_arguments(opt, self._cache)

    def next_logits(self, ids: Tensor) -> Tensor:
        written = ids.shape[1] - 1
        inputs = {"input_ids": ids[:, -1:]} if written else {"inputs_embeds": self._prompt}
        mask = F.pad(self._mask, (0, written), value=1)
        return self._opt(**inputs, attention_mask=mask, logits_to_keep=1, **self._arguments).logits[:, -1]

    def select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]


class Blip2OPTBackbone(Blip2WithOPT, TransformersBlip2):
    Settings = Blip2OPTSettings
    LanguageModel = OPTForCausalLM
    Tokenizer = GPT2TokenizerFast

    def generate_tokens(self, encoded: Encoded, **options: Any) -> Tensor:
        start = torch.full((len(encoded.mask), 1), self.tokenizer.eos_token_id, device=self.device)
        decoder = _Decoder(self.language, padded_left(encoded))
        return search(decoder, start, self.end_token_id, self.tokenizer.pad_token_id, **options)
