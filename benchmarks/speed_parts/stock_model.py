"""LAVIS's own `Blip2T5`, with the benchmark's sizes and weights and without its downloads."""

from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from accelerate import init_empty_weights
from lavis.models.blip2_models import Qformer, blip2, blip2_t5

from lavis_cl.backbones.adapters import Adapters
from lavis_cl.backbones.lavis.blip2_t5 import Blip2T5Backbone

from .workload import liven


def build(settings: Any, device: torch.device, dtype: torch.dtype) -> tuple[Any, Adapters]:
    """Our backbone is built only to hand over its tensors, and its ViT, which is LAVIS's class as it is."""
    ours = Blip2T5Backbone(settings)
    ours.freeze(device, dtype)
    liven(ours)
    t5_class = blip2_t5.T5ForConditionalGeneration
    with (
        init_empty_weights(),
        patch.object(blip2.Blip2Base, "init_tokenizer", lambda self: None),
        patch.object(blip2, "create_eva_vit_g", lambda *_: ours.visual_encoder),
        patch.object(Qformer.BertConfig, "from_pretrained", lambda _: Qformer.BertConfig(**settings.qformer_config)),
        patch.object(Qformer.BertLMHeadModel, "from_pretrained", lambda _, config: Qformer.BertLMHeadModel(config)),
        patch.object(t5_class, "from_pretrained", lambda *_, **__: t5_class(ours.t5_model.config)),
    ):
        model = blip2_t5.Blip2T5(t5_model=settings.t5_model, max_txt_len=settings.max_text_tokens)
    model.t5_model.encoder.embed_tokens = ours.t5_model.encoder.embed_tokens
    model.load_state_dict(ours.state_dict(), assign=True)
    model.requires_grad_(False).eval()
    model.maybe_autocast = lambda **_: nullcontext()  # the caller sets one precision for the whole model, as we do

    # With this transformers, LAVIS's T5 loses its decoding cache. A careful user would mend that, so it is mended here.
    prepare = model.t5_model.prepare_inputs_for_generation

    def with_cache(input_ids: torch.Tensor, past_key_values: Any = None, **kwargs: Any) -> Any:
        return prepare(input_ids, past=past_key_values, **kwargs)

    model.t5_model.prepare_inputs_for_generation = with_cache
    return model, Adapters(model, ours.adapter_layers(), settings.lora)
