"""BLIP-2 with a T5 language model, from LAVIS's ViT, Q-Former and T5 classes.

LAVIS's `Blip2T5` fixes the sizes and always downloads, so the parts are put together here, under the same names.
"""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from lavis.models import eva_vit
from lavis.models.blip2_models import Qformer
from lavis.models.blip2_models.blip2 import LayerNorm
from lavis.models.blip2_models.modeling_t5 import T5Config, T5ForConditionalGeneration
from omegaconf import MISSING
from torch import Tensor, nn
from transformers import T5TokenizerFast
from transformers.modeling_outputs import BaseModelOutput

from lavis_cl.backbones import t5_passes
from lavis_cl.backbones.base import Backbone, BackboneSettings, Exercise, Fused, TokenLogits
from lavis_cl.backbones.sharing import beams_share_source, remember_projections
from lavis_cl.backbones.weights import load_weights, locate, read_weights, reading
from lavis_cl.errors import UserError
from lavis_cl.settings import require, require_one_of

_IN_QFORMER = r"Qformer\.bert\.encoder\.layer\.\d+\.(attention\.self\.(query|key|value)|(intermediate|output)_query\.dense)"
_IN_T5 = r"t5_model\..*\.(SelfAttention\.[qkv]|DenseReluDense\.w(i|i_0|i_1|o))"
_PLACEMENTS = {"qformer": _IN_QFORMER, "language_model": _IN_T5, "both": f"{_IN_QFORMER}|{_IN_T5}"}


@dataclass
class Blip2T5Settings(BackboneSettings):
    pretrained: str = MISSING  # Q-Former, query tokens and projection
    vit_weights: str = MISSING
    t5_model: str = MISSING
    random_weights: bool = False
    adapter_placement: str = "qformer"
    num_query_token: int = 32
    vit_config: dict[str, Any] = field(default_factory=dict)
    qformer_config: dict[str, Any] = field(default_factory=dict)
    t5_config: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of(self, adapter_placement=_PLACEMENTS)
        self.check_sizes(
            vit_config=inspect.signature(eva_vit.VisionTransformer).parameters,
            qformer_config=Qformer.BertConfig().to_dict(),
            t5_config=T5Config().to_dict(),
        )
        require(self.random_weights or not self.t5_config, "t5_config is for random weights; T5's own folder sets it")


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


class Blip2T5Backbone(Backbone):
    Settings = Blip2T5Settings
    settings: Blip2T5Settings

    def __init__(self, settings: Blip2T5Settings) -> None:
        super().__init__(settings)
        self.tokenizer = T5TokenizerFast.from_pretrained(locate(settings.t5_model))
        self.end_token_id = self.tokenizer.eos_token_id
        # LAVIS trained the released Q-Former against exact GELU, not Flan-T5's approximation.
        t5_config = T5Config.from_pretrained(locate(settings.t5_model), **settings.t5_config)
        t5_config.dense_act_fn = "gelu"
        with init_empty_weights():  # LAVIS's own initialisation takes minutes at full size
            self._build_vision(settings, t5_config.d_model)
        if settings.random_weights:
            with init_empty_weights():
                self.t5_model = _CachingT5(t5_config).bfloat16()
            _allocate(self, torch.Generator().manual_seed(0))
        else:
            _allocate(self)
            self._load(settings, t5_config)
        remember_projections(self, "crossattention.self.key", "crossattention.self.value")
        remember_projections(self, "EncDecAttention.k", "EncDecAttention.v")

    def _build_vision(self, settings: Blip2T5Settings, t5_width: int) -> None:
        self.visual_encoder = eva_vit.VisionTransformer(
            img_size=settings.image_size,
            qkv_bias=True,
            norm_layer=partial(nn.LayerNorm, eps=1e-6),
            **settings.vit_config,
        )
        self.ln_vision = LayerNorm(self.visual_encoder.num_features)
        config = Qformer.BertConfig(  # its defaults are bert-base-uncased's
            encoder_width=self.visual_encoder.num_features,
            add_cross_attention=True,
            cross_attention_freq=2,
            query_length=settings.num_query_token,
            **settings.qformer_config,
        )
        bert = Qformer.BertModel(config)
        # The Q-Former reads no text in this model.
        bert.embeddings.word_embeddings = bert.embeddings.position_embeddings = None
        for layer in bert.encoder.layer:
            layer.intermediate = layer.output = None
        self.Qformer = nn.ModuleDict({"bert": bert})
        self.query_tokens = nn.Parameter(torch.empty(1, settings.num_query_token, config.hidden_size))
        self.t5_proj = nn.Linear(config.hidden_size, t5_width)

    def _load(self, settings: Blip2T5Settings, t5_config: T5Config) -> None:
        vit_weights = read_weights(settings.vit_weights)
        eva_vit.interpolate_pos_embed(self.visual_encoder, vit_weights)
        load_weights(self.visual_encoder, vit_weights, settings.vit_weights)
        del vit_weights
        with reading(settings.t5_model):
            self.t5_model, loaded = _CachingT5.from_pretrained(
                locate(settings.t5_model),
                config=t5_config,
                torch_dtype=torch.bfloat16,  # as LAVIS holds it
                low_cpu_mem_usage=True,
                output_loading_info=True,
            )
        # Transformers fills in what a file lacks with random values, or leaves it without any.
        missing = [key for key in loaded["missing_keys"] if "embed_tokens" not in key]
        missing += [name for name, parameter in self.t5_model.named_parameters() if parameter.is_meta]
        if missing:
            raise UserError(f"{settings.t5_model} does not fit this model: it lacks {missing[0]}")
        bridge = ("ln_vision", "Qformer", "query_tokens", "t5_proj")
        load_weights(self, read_weights(settings.pretrained), settings.pretrained, needed=bridge)

    @classmethod
    def weight_sources(cls, settings: Blip2T5Settings) -> dict[str, str]:
        keys = ("t5_model",) if settings.random_weights else ("pretrained", "vit_weights", "t5_model")
        return {key: getattr(settings, key) for key in keys}

    def adapter_layers(self) -> list[str]:
        pattern = re.compile(_PLACEMENTS[self.settings.adapter_placement])
        return [name for name, _ in self.named_modules() if pattern.fullmatch(name)]

    def feed_forward_layers(self) -> list[tuple[str, str]]:
        if self.settings.adapter_placement != "qformer":
            raise UserError("this method's adapters fit the Q-Former alone; leave model.adapter_placement out")
        stack = "Qformer.bert.encoder.layer"
        layers = (f"{stack}.{index}" for index, _ in self.get_submodule(stack).named_children())
        return [(f"{layer}.intermediate_query.dense", f"{layer}.output_query.dense") for layer in layers]

    @property
    def token_embeddings(self) -> nn.Embedding:
        return self.t5_model.encoder.embed_tokens

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.ln_vision(self.visual_encoder(pixels))

    def query(self, features: Tensor) -> Tensor:
        """(batch, queries, width): the Q-Former's output, which does not depend on the question."""
        queries = self.query_tokens.expand(len(features), -1, -1)
        output = self.Qformer["bert"](query_embeds=queries, encoder_hidden_states=features, return_dict=True)
        return output.last_hidden_state

    def fuse(self, features: Tensor, prompts: Sequence[str]) -> Fused:
        return self.read(self.t5_proj(self.query(features)), prompts)

    def read(self, visual: Tensor, prompts: Sequence[str]) -> Fused:
        """Runs T5's encoder on `visual`, (batch, queries, T5 width), followed by the prompt."""
        ids, mask = self.tokenize(prompts)
        embeddings = torch.cat([visual, self.token_embeddings(ids)], dim=1)
        mask = torch.cat([mask.new_ones(visual.shape[:2]), mask], dim=1)
        return Fused(t5_passes.encode(self.t5_model.encoder, embeddings, mask), mask, visual_positions=visual.shape[1])

    def decode_each(self, exercises: Sequence[Exercise]) -> list[TokenLogits]:
        """Where T5 has no adapter, one pass of it serves them all."""
        if self.settings.adapter_placement != "qformer":
            return super().decode_each(exercises)
        queries = []
        for exercise in exercises:
            with self.adapters.use(exercise.adapter):
                queries.append(self.query(exercise.features))
        fused = self.read(self.t5_proj(torch.cat(queries)), [p for exercise in exercises for p in exercise.prompts])
        found = self.decode(fused, [target for exercise in exercises for target in exercise.targets])
        return found.split([len(exercise.targets) for exercise in exercises])

    def _target_tokens(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        return self.tokenize(texts)

    def _logits(self, fused: Fused, targets: Tensor, mask: Tensor) -> Tensor:
        inputs = self.t5_model.prepare_decoder_input_ids_from_labels(targets)
        return t5_passes.decode(self.t5_model, inputs, mask, fused.states, fused.mask)

    def _search(self, fused: Fused, **options: Any) -> Tensor:
        attentions = (block.layer[1] for block in self.t5_model.decoder.block)
        # Transformers takes the batch's size from `encoder_outputs`, and repeats it per beam. It leaves `source` alone.
        stub = BaseModelOutput(fused.states[:, :1])
        with beams_share_source(attentions, options["num_beams"]):
            return self.t5_model.generate(encoder_outputs=stub, source=fused, **options)[:, 1:]


def _allocate(root: nn.Module, generator: torch.Generator | None = None) -> None:
    """Gives memory to the parameters of `root`, and with a generator, random values that keep activations bounded."""
    for module in root.modules():
        for name, placeholder in list(module.named_parameters(recurse=False)):
            value = torch.zeros(placeholder.shape, dtype=placeholder.dtype)
            if generator is not None and value.ndim > 1:
                value.copy_(torch.randn(value.shape, generator=generator).mul_(0.02))
            elif name == "weight" and value.ndim == 1:
                value.fill_(1)
            setattr(module, name, nn.Parameter(value))
