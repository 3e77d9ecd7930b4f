"""BLIP for VQA: the image encoder, question encoder and answer decoder of LAVIS's `BlipVQA`, under the same names."""

import inspect
import re
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lavis.common.utils import get_abs_path
from lavis.models.med import BertConfig, XBertEncoder, XBertLMHeadDecoder
from lavis.models.vit import VisionTransformerEncoder, interpolate_pos_embed
from torch import Tensor, nn
from transformers import BertTokenizerFast
from transformers.modeling_utils import no_init_weights

from lavis_cl.backbones.base import Backbone, Encoded
from lavis_cl.backbones.blip_settings import BlipSettings
from lavis_cl.backbones.hub import HubCheckpoint, vision_renamed
from lavis_cl.backbones.sharing import beams_share_source, remember_projections
from lavis_cl.backbones.weights import is_weight_file, load_weights, locate, read_weights
from lavis_cl.config.settings import require
from lavis_cl.storage.files import read_json

_ADAPTED = re.compile(r"text_.*\.layer\.\d+\.(attention\.self\.(query|key|value)|(intermediate|output)\.dense)")
_ADAPTED_IN_VIT = re.compile(r"visual_encoder\.blocks\.\d+\.(attn\.qkv|mlp\.fc[12])")
# What `adapt_all_layers` adds to these two.
_FURTHER = re.compile(
    r"text_.*\.layer\.\d+\.(crossattention\.self\.(query|key|value)|(cross)?attention\.output\.dense)"
)
_FURTHER_IN_VIT = re.compile(r"visual_encoder\.blocks\.\d+\.attn\.proj")
_EMBEDDINGS = re.compile(r"text_.*\.(word|position)_embeddings")
_HEAD = "text_decoder.cls"


@dataclass
class BlipVQASettings(BlipSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes(vit_config=inspect.signature(VisionTransformerEncoder).parameters, med_config=med_defaults())
        self.check_patches(self.vit_config)
        require(not is_weight_file(self.tokenizer), "tokenizer must be a Hugging Face name or folder, not a file")


def med_defaults() -> dict[str, Any]:
    return read_json(Path(get_abs_path("configs/models/med_config.json")))


class _Decoder(XBertLMHeadDecoder):
    """Masks the question's padding and uses the decoding cache, which LAVIS's generation does not."""

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, source: Encoded, past_key_values: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        return {
            "input_ids": input_ids if past_key_values is None else input_ids[:, -1:],
            "attention_mask": torch.ones_like(input_ids),
            "past_key_values": past_key_values,
            "encoder_hidden_states": source.states,
            "encoder_attention_mask": source.mask,
        }


class BlipVQABackbone(Backbone):
    Settings = BlipVQASettings
    settings: BlipVQASettings
    # Fine-tuning on answers has all but removed "?" from the decoder. Taught to end on it, it never stops.
    writes_question_marks = False

    def __init__(self, settings: BlipVQASettings) -> None:
        super().__init__(settings)
        self.tokenizer = BertTokenizerFast.from_pretrained(locate(settings.tokenizer))
        self.tokenizer.add_special_tokens({"bos_token": "[DEC]"})
        self.tokenizer.add_special_tokens({"additional_special_tokens": ["[ENC]"]})
        self.end_token_id = self.tokenizer.sep_token_id
        self.features_are_pixels = settings.adapt_image_encoder

        self.visual_encoder = VisionTransformerEncoder(img_size=settings.image_size, **settings.vit_config)
        sizes = med_defaults() | settings.med_config
        with no_init_weights():  # the encoder attends to the image, and the decoder to the encoder
            encoder_config = BertConfig(**sizes | {"encoder_width": self.visual_encoder.embed_dim})
            self.text_encoder = XBertEncoder(encoder_config, add_pooling_layer=False)
            self.text_decoder = _Decoder(BertConfig(**sizes | {"encoder_width": sizes["hidden_size"]}))
        self.text_decoder.tie_weights()
        remember_projections(self, "crossattention.self.key", "crossattention.self.value")

        weights = _read(settings.pretrained)
        if (positions := weights.get("visual_encoder.pos_embed")) is not None:
            with redirect_stdout(None):  # LAVIS announces it
                weights["visual_encoder.pos_embed"] = interpolate_pos_embed(positions, self.visual_encoder)
        load_weights(self, weights, settings.pretrained)

    @classmethod
    def weight_sources(cls, settings: BlipVQASettings) -> dict[str, str]:
        return {"pretrained": settings.pretrained, "tokenizer": settings.tokenizer}

    @classmethod
    def transformers_name(cls, name: str) -> str:
        return name if name.startswith("text_") else super().transformers_name(name)

    def adapter_layers(self) -> list[str]:
        in_text, in_vit = [_ADAPTED], [_ADAPTED_IN_VIT]
        if self.settings.adapt_all_layers:
            in_text, in_vit = [*in_text, _FURTHER], [*in_vit, _FURTHER_IN_VIT]
        return self._named(*in_text, *(in_vit if self.features_are_pixels else ()))

    def adapter_embeddings(self) -> list[str]:
        return self._named(_EMBEDDINGS) if self.settings.adapt_all_layers else []

    def _named(self, *patterns: re.Pattern[str]) -> list[str]:
        return [name for name, _ in self.named_modules() if any(pattern.fullmatch(name) for pattern in patterns)]

    def copied_modules(self) -> dict[str, float]:
        """The head's copy has its own output matrix, which is no longer tied to the word embeddings."""
        return {_HEAD: 1.0} if self.settings.train_answer_head else {}

    def first_task_modules(self) -> Collection[str]:
        return self.copied_modules()

    def feed_forward_layers(self) -> list[tuple[str, str]]:
        layers = (f"text_encoder.encoder.layer.{index}" for index in range(len(self.text_encoder.encoder.layer)))
        return [(f"{layer}.intermediate.dense", f"{layer}.output.dense") for layer in layers]

    @property
    def token_embeddings(self) -> nn.Embedding:
        embeddings = self.text_encoder.get_input_embeddings()
        return getattr(embeddings, "base_layer", embeddings)

    def encode_images(self, pixels: Tensor) -> Tensor:
        return pixels if self.features_are_pixels else self.visual_encoder.forward_features(pixels)

    def embed_images(self, features: Tensor) -> Tensor:
        with self.adapters.use():
            return (
                (self.visual_encoder.forward_features(features) if self.features_are_pixels else features)
                .float()
                .mean(1)
            )

    def encode_prompts(self, features: Tensor, prompts: Sequence[str]) -> Encoded:
        if self.features_are_pixels:
            features = self.visual_encoder.forward_features(features)
        ids, mask = self.tokenize(prompts)
        ids[:, 0] = self.tokenizer.convert_tokens_to_ids("[ENC]")
        output = self.text_encoder(ids, attention_mask=mask, encoder_hidden_states=features, return_dict=True)
        return Encoded(output.last_hidden_state, mask)

    def target_tokens(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        ids, mask = self.tokenize(texts)
        return ids[:, 1:], mask[:, 1:]

    def _start_tokens(self, encoded: Encoded) -> Tensor:
        return torch.full((len(encoded.states), 1), self.tokenizer.bos_token_id, device=self.device)

    def token_logits(self, encoded: Encoded, targets: Tensor, mask: Tensor) -> Tensor:
        inputs = torch.cat([self._start_tokens(encoded), targets[:, :-1]], dim=1)
        return self.text_decoder(
            inputs, encoder_hidden_states=encoded.states, encoder_attention_mask=encoded.mask, use_cache=False
        ).logits

    def generate_tokens(self, encoded: Encoded, **options: Any) -> Tensor:
        attentions = (layer.crossattention for layer in self.text_decoder.bert.encoder.layer)
        with beams_share_source(attentions, options["num_beams"]):
            return self.text_decoder.generate(
                input_ids=self._start_tokens(encoded),
                source=encoded,  # transformers repeats tensors per beam, but does not look inside a `Encoded`
                eos_token_id=self.end_token_id,
                pad_token_id=self.tokenizer.pad_token_id,
                **options,
            )[:, 1:]


def _read(source: str) -> dict[str, Tensor]:
    """The weights under LAVIS's names."""
    weights = read_weights(source) if is_weight_file(source) else HubCheckpoint(source)
    return {vision_renamed(name): tensor.float() for name, tensor in weights.items()}
