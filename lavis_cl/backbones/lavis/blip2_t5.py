"""BLIP-2 with LAVIS's T5."""

from dataclasses import dataclass
from typing import Any

from lavis.models.blip2_models.modeling_t5 import T5Config, T5ForConditionalGeneration
from torch import Tensor
from transformers import T5TokenizerFast
from transformers.modeling_outputs import BaseModelOutput

from lavis_cl.backbones.base import Encoded
from lavis_cl.backbones.blip2.settings import T5Settings
from lavis_cl.backbones.blip2.t5 import Blip2WithT5
from lavis_cl.backbones.lavis.blip2 import LavisBlip2, vision_sizes
from lavis_cl.backbones.search import OPTIONS
from lavis_cl.backbones.t5_passes import scales_output


@dataclass
class Blip2T5Settings(T5Settings):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_parts("t5", **vision_sizes(), t5_config=T5Config().to_dict())


class Blip2T5Backbone(Blip2WithT5, LavisBlip2):
    Settings = Blip2T5Settings
    LanguageModel = T5ForConditionalGeneration
    Tokenizer = T5TokenizerFast
    t5_model: Any

    def _hub_config(self, stored: dict[str, Any]) -> Any:
        config = super()._hub_config(stored)
        config.tie_word_embeddings = scales_output(config)  # LAVIS's T5 reads no other key for this
        if config.decoder_start_token_id is None:
            config.decoder_start_token_id = config.pad_token_id
        return config

    def generate_tokens(self, encoded: Encoded, **options: Any) -> Tensor:
        """A method may pass any option of `generate`, and for those that our search lacks LAVIS's T5 runs its own."""
        if (
            options.keys() <= OPTIONS
            and "max_new_tokens" in options
            and not options.get("top_k", options.get("do_sample"))
        ):
            return super().generate_tokens(encoded, **options)
        source = BaseModelOutput(encoded.states)
        return self.t5_model.generate(encoder_outputs=source, attention_mask=encoded.mask, **options)[:, 1:]
