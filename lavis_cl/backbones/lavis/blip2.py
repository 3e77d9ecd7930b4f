"""BLIP-2 up to its language model, from LAVIS's ViT and Q-Former classes.

LAVIS's own models fix the sizes and always download, so the parts are put together here, under the same names.
"""

import inspect
from collections import ChainMap
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from lavis.models import eva_vit
from lavis.models.blip2_models import Qformer
from lavis.models.blip2_models.blip2 import LayerNorm
from torch import Tensor, nn

from lavis_cl.backbones.blip2.base import Blip2Backbone
from lavis_cl.backbones.blip2.settings import Blip2Settings
from lavis_cl.backbones.blip2.stored import resized_positions
from lavis_cl.backbones.lavis.blip2_hub import HubBlip2
from lavis_cl.backbones.sharing import remember_projections
from lavis_cl.backbones.weights import allocate, load_weights, locate, misfit, read_weights, reading


def vision_sizes() -> dict[str, Collection[str]]:
    """The keys that `vit_config` and `qformer_config` may have."""
    vit = inspect.signature(eva_vit.VisionTransformer).parameters
    return {"vit_config": vit, "qformer_config": Qformer.BertConfig().to_dict()}


class LavisBlip2(Blip2Backbone):
    def __init__(self, settings: Blip2Settings) -> None:
        super().__init__(settings)
        if settings.is_from_hub:
            self._load_from_hub(HubBlip2(settings.pretrained, self.LANGUAGE))
        else:
            source = getattr(settings, f"{self.LANGUAGE}_model")
            self.tokenizer = self.Tokenizer.from_pretrained(locate(source))
            changes = getattr(settings, f"{self.LANGUAGE}_config")
            config = self._as_in_lavis(self.LanguageModel.config_class.from_pretrained(locate(source), **changes))
            self._build_vision(settings.vit_config, settings.qformer_config, settings.num_query_token, config)
            if settings.random_weights:
                self._build_language_model(config, torch.Generator().manual_seed(0))
                self.language.tie_weights()
            else:
                allocate(self)
                self._load_from_lavis(source, config)
        remember_projections(self, "crossattention.self.key", "crossattention.self.value")

    def _hub_config(self, stored: dict[str, Any]) -> Any:
        return self.LanguageModel.config_class(**stored)

    @init_empty_weights()  # LAVIS's own initialisation takes minutes at full size
    def _build_vision(self, vit: dict[str, Any], qformer: dict[str, Any], queries: int, language_config: Any) -> None:
        self.visual_encoder = eva_vit.VisionTransformer(
            img_size=self.settings.image_size, qkv_bias=True, norm_layer=partial(nn.LayerNorm, eps=1e-6), **vit
        )
        self.ln_vision = LayerNorm(self.visual_encoder.num_features)
        config = Qformer.BertConfig(  # its defaults are bert-base-uncased's
            encoder_width=self.visual_encoder.num_features,
            add_cross_attention=True,
            query_length=queries,
            **{"cross_attention_freq": 2} | qformer,
        )
        bert = Qformer.BertModel(config)
        # The Q-Former reads no text in this model.
        bert.embeddings.word_embeddings = bert.embeddings.position_embeddings = None
        for layer in bert.encoder.layer:
            layer.intermediate = layer.output = None
        self.Qformer = nn.ModuleDict({"bert": bert})
        self.query_tokens = nn.Parameter(torch.empty(1, queries, config.hidden_size))
        self.add_module(f"{self.LANGUAGE}_proj", nn.Linear(config.hidden_size, language_config.hidden_size))

    def _build_language_model(self, config: Any, generator: torch.Generator | None = None) -> None:
        with init_empty_weights():
            self.add_module(f"{self.LANGUAGE}_model", self.LanguageModel(config).to(self.LANGUAGE_DTYPE))
        allocate(self, generator)

    def _load_from_lavis(self, source: str, config: Any) -> None:
        vit_weights = read_weights(self.settings.vit_weights)
        load_weights(self.visual_encoder, self._resized(vit_weights, "pos_embed"), self.settings.vit_weights)
        del vit_weights
        with reading(source):
            model, loaded = self.LanguageModel.from_pretrained(
                locate(source),
                config=config,
                torch_dtype=self.LANGUAGE_DTYPE,
                low_cpu_mem_usage=True,
                output_loading_info=True,
            )
        # Transformers fills in what a file lacks with random values, or leaves it without any.
        missing = [key for key in loaded["missing_keys"] if "embed_tokens" not in key]
        missing += [name for name, parameter in model.named_parameters() if parameter.is_meta]
        if missing:
            raise misfit(source, f"it lacks {missing[0]}")
        self.add_module(f"{self.LANGUAGE}_model", model)
        load_weights(self, read_weights(self.settings.pretrained), self.settings.pretrained, needed=self._bridge)

    def _load_from_hub(self, stored: HubBlip2) -> None:
        self.settings.check_patches(stored.vit_config)
        self.tokenizer = stored.checkpoint.tokenizer(self.Tokenizer)
        config = self._hub_config(stored.language_config)
        self._build_vision(stored.vit_config, stored.qformer_config, stored.queries, config)
        for module in (*self.visual_encoder.modules(), self.ln_vision):
            if isinstance(module, nn.LayerNorm):
                module.eps = stored.vit_epsilon
        self._build_language_model(config)
        is_tied = stored.language_config.get("tie_word_embeddings", True)
        if is_tied and f"{self.LANGUAGE}_model.lm_head.weight" not in stored:
            self.language.lm_head.weight = self.token_embeddings.weight
        load_weights(self, self._resized(stored, "visual_encoder.pos_embed"), self.settings.pretrained)

    def _resized(self, weights: Any, name: str) -> Mapping[str, Tensor]:
        """With the position embedding `name` interpolated to `image_size`."""
        if name not in weights:
            return weights
        return ChainMap({name: resized_positions(weights[name], self.visual_encoder.patch_embed.num_patches)}, weights)

    @property
    def language(self) -> Any:
        return self.get_submodule(f"{self.LANGUAGE}_model")

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.ln_vision(self.visual_encoder(pixels))

    def query(self, features: Tensor) -> Tensor:
        queries = self.query_tokens.expand(len(features), -1, -1)
        output = self.Qformer["bert"](query_embeds=queries, encoder_hidden_states=features, return_dict=True)
        return output.last_hidden_state

    def project(self, queries: Tensor) -> Tensor:
        return self.get_submodule(f"{self.LANGUAGE}_proj")(queries)
