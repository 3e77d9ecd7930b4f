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
from lavis_cl.backbones.blip2.t5_passes import scales_output
from lavis_cl.backbones.lavis.blip2 import LavisBlip2, vision_sizes
from lavis_cl.backbones.sharing import beams_share_source


@dataclass
class Blip2T5Settings(T5Settings):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_parts("t5", **vision_sizes(), t5_config=T5Config().to_dict())


class _CachingT5(T5ForConditionalGeneration):
    """LAVIS's T5 expects the decoding cache under a name that transformers no longer uses, and so runs without it."""

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, source: Encoded, past_key_values: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        return {
            "decoder_input_ids": input_ids if past_key_values is None else input_ids[:, -1:],
            "past_key_values": past_key_values,
            "encoder_outputs": BaseModelOutput(source.states),
            "attention_mask": source.mask,
            "use_cache": True,
        }

    def _reorder_cache(self, past: Any, beam_idx: Tensor) -> Any:
        """A layer's last two tensors are the source's keys and values, which the beams share."""
        return tuple((keys[beam_idx], values[beam_idx], *shared) for keys, values, *shared in past)


class Blip2T5Backbone(Blip2WithT5, LavisBlip2):
    Settings = Blip2T5Settings
    LanguageModel = _CachingT5
    Tokenizer = T5TokenizerFast
    t5_model: Any

    def _hub_config(self, stored: dict[str, Any]) -> Any:
        config = super()._hub_config(stored)
        config.tie_word_embeddings = scales_output(config)  # LAVIS's T5 reads no other key for this
        if config.decoder_start_token_id is None:
            config.decoder_start_token_id = config.pad_token_id
        return config

    def generate_tokens(self, encoded: Encoded, **options: Any) -> Tensor:
        attentions = (block.layer[1] for block in self.t5_model.decoder.block)
        # Transformers takes the batch's size from `encoder_outputs`, and repeats it per beam. It leaves `source` alone.
        stub = BaseModelOutput(encoded.states[:, :1])
        with beams_share_source(attentions, options["num_beams"]):
            return self.t5_model.generate(encoder_outputs=stub, source=encoded, **options)[:, 1:]
