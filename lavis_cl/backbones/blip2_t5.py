"""BLIP-2 with T5, an encoder and a decoder, as its language model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lavis.models.blip2_models.modeling_t5 import T5Config, T5ForConditionalGeneration
from torch import Tensor
from transformers import T5TokenizerFast
from transformers.modeling_outputs import BaseModelOutput

from lavis_cl.backbones import t5_passes
from lavis_cl.backbones.base import Fused
from lavis_cl.backbones.blip2 import Blip2Backbone, Blip2Settings
from lavis_cl.backbones.sharing import beams_share_source, remember_projections


@dataclass
class Blip2T5Settings(Blip2Settings):
    t5_model: str = ""
    t5_config: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_parts("t5", T5Config)


class _CachingT5(T5ForConditionalGeneration):
    """LAVIS's T5 expects the decoding cache under a name that transformers no longer uses, and so runs without it."""

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, source: Fused, past_key_values: Any = None, **kwargs: Any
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


class Blip2T5Backbone(Blip2Backbone):
    Settings = Blip2T5Settings
    LANGUAGE = "t5"
    LANGUAGE_LAYERS = r"t5_model\..*\.(SelfAttention\.[qkv]|DenseReluDense\.w(i|i_0|i_1|o))"
    LANGUAGE_DTYPE = torch.bfloat16
    LanguageModel = _CachingT5
    Tokenizer = T5TokenizerFast
    t5_model: Any

    def __init__(self, settings: Blip2T5Settings) -> None:
        super().__init__(settings)
        self.end_token_id = self.tokenizer.eos_token_id
        remember_projections(self, "EncDecAttention.k", "EncDecAttention.v")

    def _as_in_lavis(self, config: Any) -> Any:
        config.dense_act_fn = "gelu"  # the released Q-Former was trained against this, not Flan-T5's approximation
        return config

    def _hub_config(self, stored: dict[str, Any]) -> Any:
        config = super()._hub_config(stored)
        # To LAVIS's T5 this key also means "scale the decoder's output", which transformers 5 stores apart.
        config.tie_word_embeddings = stored.get("scale_decoder_outputs", config.tie_word_embeddings)
        if config.decoder_start_token_id is None:
            config.decoder_start_token_id = config.pad_token_id
        return config

    def _encode(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        return t5_passes.encode(self.t5_model.encoder, embeddings, mask)

    def target_tokens(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        return self.tokenize(texts)

    def token_logits(self, fused: Fused, targets: Tensor, mask: Tensor) -> Tensor:
        inputs = self.t5_model.prepare_decoder_input_ids_from_labels(targets)
        return t5_passes.decode(self.t5_model, inputs, mask, fused.states, fused.mask)

    def search_tokens(self, fused: Fused, **options: Any) -> Tensor:
        attentions = (block.layer[1] for block in self.t5_model.decoder.block)
        # Transformers takes the batch's size from `encoder_outputs`, and repeats it per beam. It leaves `source` alone.
        stub = BaseModelOutput(fused.states[:, :1])
        with beams_share_source(attentions, options["num_beams"]):
            return self.t5_model.generate(encoder_outputs=stub, source=fused, **options)[:, 1:]
