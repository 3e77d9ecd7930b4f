"""BLIP-2 with transformers' T5."""

from dataclasses import dataclass
from typing import Any

from transformers import (
    PreTrainedTokenizerFast,
    T5Config,
    T5ForConditionalGeneration,
)

from lavis_cl.backbones.blip2.settings import T5Settings
from lavis_cl.backbones.blip2.t5 import Blip2WithT5
from lavis_cl.backbones.transformers.blip2 import TransformersBlip2
from lavis_cl.backbones.transformers.lavis_layout import VISION_SIZES


@dataclass
class Blip2T5Settings(T5Settings):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_parts("t5", **VISION_SIZES, t5_config=T5Config().to_dict())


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
