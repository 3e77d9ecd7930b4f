"""BLIP-2 from the modules of transformers' `Blip2ForConditionalGeneration`, under the names that they have there."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Blip2Config, Blip2ForConditionalGeneration

from lavis_cl.backbones.blip2.base import Blip2Backbone
from lavis_cl.backbones.blip2.names import lavis_name
from lavis_cl.backbones.blip2.settings import Blip2Settings
from lavis_cl.backbones.blip2.stored import read_config, resized_positions
from lavis_cl.backbones.hub import HubCheckpoint
from lavis_cl.backbones.sharing import remember_projections
from lavis_cl.backbones.transformers.lavis_layout import blip2_config, read_vit
from lavis_cl.backbones.transformers.loading import load_pretrained, quietly, require_complete
from lavis_cl.backbones.weights import allocate, load_weights, locate, read_weights


class TransformersBlip2(Blip2Backbone):
    """Models are loaded with nothing tied, and tied here. Transformers ties every T5, and so would silently put the
    embeddings in place of a head that the file lacks."""

    language_model: Any

    def __init__(self, settings: Blip2Settings) -> None:
        super().__init__(settings)
        if settings.is_from_hub:
            self._load_whole(settings.pretrained)
        else:
            self._load_parts(getattr(settings, f"{self.LANGUAGE}_model"))
        # As LAVIS's tokenizers do, or "it 's" would be another answer here than there.
        self.tokenizer.clean_up_tokenization_spaces = True
        self.tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output = True
        remember_projections(self, "crossattention.attention.key", "crossattention.attention.value")

    def _language_config(self, stored: dict[str, Any]) -> Any:
        """From the keys of a config.json, with `tie_word_embeddings` as it is there."""
        config = self.LanguageModel.config_class.from_dict(dict(stored))
        config.tie_word_embeddings = stored.get("tie_word_embeddings", True)
        return config

    def _load_whole(self, source: str) -> None:
        checkpoint = HubCheckpoint(source)
        stored = read_config(checkpoint, source, self.LANGUAGE)
        with quietly():
            self.tokenizer = checkpoint.tokenizer(self.Tokenizer)
            config = Blip2Config.from_pretrained(checkpoint.folder)
            config.text_config = self._language_config(stored["text_config"])
        self.settings.check_patches({"patch_size": config.vision_config.patch_size})
        may_tie, config.text_config.tie_word_embeddings = config.text_config.tie_word_embeddings, False
        model, missing = load_pretrained(
            Blip2ForConditionalGeneration,
            str(checkpoint.folder),
            config=config,
            dtype=torch.float32,  # `freeze` narrows it, once the run's precision is known
            use_safetensors=not checkpoint.is_pickled,
        )
        self._take_vision(model)
        self.language_model = model.language_model
        ties_head = may_tie and "language_model.lm_head.weight" in missing
        require_complete(source, missing - self._tie(ties_head, missing, prefix="language_model."))
        embeddings = self.vision_model.embeddings
        patches = (self.settings.image_size // config.vision_config.patch_size) ** 2
        embeddings.position_embedding = nn.Parameter(resized_positions(embeddings.position_embedding.data, patches))

    def _load_parts(self, source: str) -> None:
        """From files in LAVIS's layout, or at random. `source` holds the language model."""
        with quietly():
            self.tokenizer = self.Tokenizer.from_pretrained(locate(source))
            stored, _ = self.LanguageModel.config_class.get_config_dict(locate(source))
            changes = getattr(self.settings, f"{self.LANGUAGE}_config")
            config = self._as_in_lavis(self._language_config(stored | changes))
        ties_head, config.tie_word_embeddings = config.tie_word_embeddings, False
        with torch.device("meta"), quietly():
            model = Blip2ForConditionalGeneration(blip2_config(self.settings, config))
        self._take_vision(model)
        self.vision_model.post_layernorm.eps = 1e-5  # in LAVIS this norm is apart from the ViT, with torch's default
        if self.settings.random_weights:
            self.language_model = model.language_model.to(self.LANGUAGE_DTYPE)
            self.language.set_input_embeddings(self.token_embeddings)
            allocate(self, torch.Generator().manual_seed(0))
            self._tie(ties_head)
        else:
            self._load_vision(self.settings.vit_weights, self.settings.pretrained)
            model, missing = load_pretrained(self.LanguageModel, source, config=config, dtype=self.LANGUAGE_DTYPE)
            self.language_model = model.to(self.LANGUAGE_DTYPE)  # transformers may keep some layers in 32 bits
            require_complete(source, missing - self._tie(ties_head, missing))

    def _load_vision(self, vit_source: str, bridge_source: str) -> None:
        allocate(self)
        patches = self.vision_model.embeddings.num_patches
        load_weights(self, read_vit(vit_source, patches), vit_source, ["visual_encoder"], self.stored_name)
        load_weights(self, read_weights(bridge_source), bridge_source, self._bridge, self.stored_name)

    def _take_vision(self, model: Any) -> None:
        self.query_tokens = model.query_tokens
        self.vision_model, self.qformer = model.vision_model, model.qformer
        self.language_projection = model.language_projection

    def _tie(self, ties_head: bool, missing: Collection[str] = (), prefix: str = "") -> set[str]:
        """Makes the copies of the token embeddings one parameter, from any copy that is not `missing`. Returns the
        names that this supplies, each with `prefix`."""
        endings = ("shared", "embed_tokens", "lm_head") if ties_head else ("shared", "embed_tokens")
        layers = {name: layer for name, layer in self.language.named_modules() if name.endswith(endings)}
        copies = {f"{prefix}{name}.weight": layer for name, layer in layers.items()}
        loaded = [layer.weight for name, layer in copies.items() if name not in missing]
        for layer in copies.values() if loaded else ():
            layer.weight = loaded[0]
        # Where no copy was loaded, the first one is named as missing.
        return set(copies) if loaded else set(list(copies)[1:])

    @property
    def language(self) -> Any:
        return self.language_model

    def stored_name(self, name: str) -> str:
        return lavis_name(name, self.LANGUAGE)

    def encode_images(self, pixels: Tensor) -> Tensor:
        # Transformers would take the first few position embeddings for a smaller image.
        if pixels.shape[2:] != (size := (self.settings.image_size,) * 2):
            raise ValueError(f"this model takes images of {size} pixels, not {tuple(pixels.shape[2:])}")
        return self.vision_model(pixels).last_hidden_state

    def query(self, features: Tensor) -> Tensor:
        queries = self.query_tokens.expand(len(features), -1, -1)
        return self.qformer(query_embeds=queries, encoder_hidden_states=features).last_hidden_state

    def project(self, queries: Tensor) -> Tensor:
        return self.language_projection(queries)

    def _fingerprinted_weights(self) -> Iterator[Tensor]:
        """Those of LAVIS's model in its order, so that a checkpoint finds its weights on either stack."""
        embeddings = self.vision_model.embeddings
        yield from (self.query_tokens, embeddings.class_embedding, *embeddings.patch_embedding.parameters())
        for block in self.vision_model.encoder.layers:
            attention = block.self_attn
            query_bias, _, value_bias = attention.qkv.bias.chunk(3)  # the keys' bias cancels in the softmax
            yield from (*block.layer_norm1.parameters(), query_bias, value_bias, attention.qkv.weight)
            for part in (attention.projection, block.layer_norm2, block.mlp):
                yield from part.parameters()
        for part in (self.vision_model.post_layernorm, self.qformer, self.language_projection, self.language):
            yield from part.parameters()
