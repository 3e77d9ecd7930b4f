"""BLIP-2 with transformers' T5."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    PreTrainedTokenizerFast,
    T5Config,
    T5ForConditionalGeneration,
)

from lavis_cl.backbones.base import Encoded
from lavis_cl.backbones.blip2.settings import T5Settings
from lavis_cl.backbones.blip2.t5 import Blip2WithT5
from lavis_cl.backbones.search import search
from lavis_cl.backbones.transformers.blip2 import TransformersBlip2
from lavis_cl.backbones.transformers.caches import cache_arguments
from lavis_cl.backbones.transformers.lavis_layout import VISION_SIZES


@dataclass
class Blip2T5Settings(T5Settings):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_parts("t5", **VISION_SIZES, t5_config=T5Config().to_dict())


class _Decoder:
    """The source is projected in the first step, before a sample has several beams."""

    def __init__(self, t5: Any, source: Encoded) -> None:
        self._t5, self._states, self._mask = t5, source.states, source.mask
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self._arguments = cache_arguments(t5, self._cache)

    def next_logits(self, ids: Tensor) -> Tensor:
        source = {"encoder_outputs": (self._states,), "attention_mask": self._mask}
        return self._t5(decoder_input_ids=ids[:, -1:], **source, **self._arguments).logits[:, -1]

    def select(self, rows: Tensor) -> None:
        self._cache.self_attention_cache.reorder_cache(rows)
        if len(rows) != len(self._mask):  # from then on, a sample's beams all have the same source
            self._cache.cross_attention_cache.reorder_cache(rows)
            self._states, self._mask = self._states[rows], self._mask[rows]


class Blip2T5Backbone(Blip2WithT5, TransformersBlip2):
    Settings = Blip2T5Settings
    LanguageModel = T5ForConditionalGeneration
    Tokenizer = PreTrainedTokenizerFast  # T5's own class would rebuild the tokenizer, and not read it as it is stored

    def _language_config(self, stored: dict[str, Any]) -> Any:
        config = super()._language_config(stored)
        config.scale_decoder_outputs = stored.get("scale_decoder_outputs", config.tie_word_embeddings)
        if getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = config.pad_token_id
        return config

    def generate_tokens(self, encoded: Encoded, **options: Any) -> Tensor:
        config = self.language.config
        start = torch.full((len(encoded.mask), 1), config.decoder_start_token_id, device=self.device)
        return search(_Decoder(self.language, encoded), start, self.end_token_id, config.pad_token_id, **options)
