"""BLIP-2 up to its language model, from LAVIS's ViT and Q-Former classes.

LAVIS's own models fix the sizes and always download, so the parts are put together here, under the same names.
"""

import inspect
import re
from abc import abstractmethod
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from accelerate import init_empty_weights
from lavis.models import eva_vit
from lavis.models.blip2_models import Qformer
from lavis.models.blip2_models.blip2 import LayerNorm
from omegaconf import MISSING
from torch import Tensor, nn

from lavis_cl.backbones.base import Backbone, BackboneSettings, Exercise, Fused, TokenLogits
from lavis_cl.backbones.blip2_hub import HubBlip2, hub_name
from lavis_cl.backbones.sharing import remember_projections
from lavis_cl.backbones.weights import is_weight_file, load_weights, locate, read_weights, reading
from lavis_cl.errors import UserError
from lavis_cl.settings import require, require_one_of

_IN_QFORMER = r"Qformer\..*\.layer\.\d+\.(attention\.self\.(query|key|value)|(intermediate|output)_query\.dense)"


@dataclass
class Blip2Settings(BackboneSettings):
    """A subclass adds `<language>_model`, a hub name or folder, and `<language>_config`."""

    pretrained: str = MISSING  # LAVIS's file with the Q-Former, or Hugging Face's name or folder of the whole model
    vit_weights: str = ""
    random_weights: bool = False
    adapter_placement: str = "qformer"
    num_query_token: int = 32
    vit_config: dict[str, Any] = field(default_factory=dict)
    qformer_config: dict[str, Any] = field(default_factory=dict)

    def check_parts(self, language: str, config_class: Any) -> None:
        require_one_of(self, adapter_placement=["qformer", "language_model", "both"])
        self.check_sizes(
            vit_config=inspect.signature(eva_vit.VisionTransformer).parameters,
            qformer_config=Qformer.BertConfig().to_dict(),
            **{f"{language}_config": config_class().to_dict()},
        )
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


class Blip2Backbone(Backbone):
    LANGUAGE: ClassVar[str]  # LAVIS calls the language model `<this>_model`, and the projection into it `<this>_proj`
    LANGUAGE_LAYERS: ClassVar[str]  # a pattern for those of its layers that can take adapters
    LANGUAGE_DTYPE: ClassVar[torch.dtype]  # as LAVIS holds it
    LanguageModel: ClassVar[Any]
    Tokenizer: ClassVar[Any]
    settings: Blip2Settings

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
                self.language_model.tie_weights()
            else:
                _allocate(self)
                self._load_from_lavis(source, config)
        remember_projections(self, "crossattention.self.key", "crossattention.self.value")

    def _as_in_lavis(self, config: Any) -> Any:
        """The language model's configuration, with any change that LAVIS makes to it."""
        return config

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
        _allocate(self, generator)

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
            raise UserError(f"{source} does not fit this model: it lacks {missing[0]}")
        self.add_module(f"{self.LANGUAGE}_model", model)
        bridge = ("ln_vision", "Qformer", "query_tokens", f"{self.LANGUAGE}_proj")
        load_weights(self, read_weights(self.settings.pretrained), self.settings.pretrained, needed=bridge)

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
            self.language_model.lm_head.weight = self.token_embeddings.weight
        load_weights(self, self._resized(stored, "visual_encoder.pos_embed"), self.settings.pretrained)

    def _resized(self, weights: Any, name: str) -> Mapping[str, Tensor]:
        """With the position embedding `name` interpolated to `image_size`."""
        if name not in weights:
            return weights
        positions = {"pos_embed": weights[name]}
        with redirect_stdout(None):  # LAVIS announces it
            eva_vit.interpolate_pos_embed(self.visual_encoder, positions)
        return ChainMap({name: positions["pos_embed"]}, weights)

    @classmethod
    def weight_sources(cls, settings: Blip2Settings) -> dict[str, str]:
        return {key: getattr(settings, key) for key in settings.source_keys(cls.LANGUAGE)}

    @classmethod
    def transformers_name(cls, name: str) -> str:
        return hub_name(name, cls.LANGUAGE)

    @property
    def language_model(self) -> Any:
        return self.get_submodule(f"{self.LANGUAGE}_model")

    @property
    def token_embeddings(self) -> nn.Embedding:
        return self.language_model.get_input_embeddings()

    def adapter_layers(self) -> list[str]:
        places = {"qformer": _IN_QFORMER, "language_model": self.LANGUAGE_LAYERS}
        pattern = places.get(self.settings.adapter_placement, "|".join(places.values()))
        return [name for name, _ in self.named_modules() if re.fullmatch(pattern, name)]

    def feed_forward_layers(self) -> list[tuple[str, str]]:
        if self.settings.adapter_placement != "qformer":
            raise UserError("this method's adapters fit the Q-Former alone; leave model.adapter_placement out")
        stack = "Qformer.bert.encoder.layer"
        layers = (f"{stack}.{index}" for index, _ in self.get_submodule(stack).named_children())
        return [(f"{layer}.intermediate_query.dense", f"{layer}.output_query.dense") for layer in layers]

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.ln_vision(self.visual_encoder(pixels))

    def query(self, features: Tensor) -> Tensor:
        """(batch, queries, width): the Q-Former's output, which does not depend on the question."""
        queries = self.query_tokens.expand(len(features), -1, -1)
        output = self.Qformer["bert"](query_embeds=queries, encoder_hidden_states=features, return_dict=True)
        return output.last_hidden_state

    def project(self, queries: Tensor) -> Tensor:
        return self.get_submodule(f"{self.LANGUAGE}_proj")(queries)

    def fuse(self, features: Tensor, prompts: Sequence[str]) -> Fused:
        return self.read(self.project(self.query(features)), prompts)

    def read(self, visual: Tensor, prompts: Sequence[str]) -> Fused:
        """Has the language model read `visual`, (batch, queries, its width), followed by the prompt."""
        ids, mask = self.tokenize(prompts)
        embeddings = torch.cat([visual, self.token_embeddings(ids)], dim=1)
        mask = torch.cat([mask.new_ones(visual.shape[:2]), mask], dim=1)
        return Fused(self._encode(embeddings, mask), mask, visual_positions=visual.shape[1])

    @abstractmethod
    def _encode(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        """The language model's encoder."""

    def decode_each(self, exercises: Sequence[Exercise]) -> list[TokenLogits]:
        """Where the language model has no adapter, one pass of it serves them all."""
        if self.settings.adapter_placement != "qformer":
            return super().decode_each(exercises)
        queries = []
        for exercise in exercises:
            with self.adapters.use(exercise.adapter):
                queries.append(self.query(exercise.features))
        fused = self.read(self.project(torch.cat(queries)), [p for exercise in exercises for p in exercise.prompts])
        found = self.decode(fused, [target for exercise in exercises for target in exercise.targets])
        return found.split([len(exercise.targets) for exercise in exercises])


def _allocate(root: nn.Module, generator: torch.Generator | None = None) -> None:
    """Gives the parameters of `root` untouched memory, or with a generator, values that keep activations bounded."""
    for module in root.modules():
        for name, placeholder in list(module.named_parameters(recurse=False)):
            value = torch.empty(placeholder.shape, dtype=placeholder.dtype)
            if generator is not None and value.ndim > 1:
                value.copy_(torch.randn(value.shape, generator=generator).mul_(0.02))
            elif generator is not None:
                value.fill_(name == "weight")
            setattr(module, name, nn.Parameter(value))
