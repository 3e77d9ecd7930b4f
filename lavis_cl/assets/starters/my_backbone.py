"""A backbone to start from: a T5 that reads an image's patches, through a fixed random projection, before the question.

It runs as it is, on both stacks, and sees little. Put your own model's parts in the place of these.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast, T5ForConditionalGeneration
from transformers.modeling_outputs import BaseModelOutput

from lavis_cl.backbones import Backbone, BackboneSettings, Encoded
from lavis_cl.models import register_backbone


@dataclass
class Settings(BackboneSettings):
    image_size: int = 64
    language_model: str = str(files("lavis_cl") / "assets/tiny/t5")  # a folder; each field becomes a key under model


@register_backbone("my_backbone")
class MyBackbone(Backbone):
    Settings = Settings

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        file = f"{settings.language_model}/tokenizer.json"
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_file=file, eos_token="</s>", pad_token="<pad>")
        self.end_token_id = self.tokenizer.eos_token_id
        self.t5 = T5ForConditionalGeneration.from_pretrained(settings.language_model)
        self.patches = nn.Conv2d(3, self.t5.config.d_model, kernel_size=16, stride=16, bias=False)
        nn.init.normal_(self.patches.weight, std=0.02, generator=torch.Generator().manual_seed(0))

    @classmethod
    def weight_sources(cls, settings: Any) -> dict[str, str]:
        return {"language_model": settings.language_model}

    def adapter_layers(self) -> list[str]:
        return [name for name, _ in self.named_modules() if name.endswith((".q", ".k", ".v", ".wo"))]

    def feed_forward_layers(self) -> list[tuple[str, str]]:
        blocks = (f"t5.encoder.block.{index}.layer.1.DenseReluDense" for index in range(len(self.t5.encoder.block)))
        return [(f"{block}.wi_0", f"{block}.wo") for block in blocks]

    @property
    def token_embeddings(self) -> nn.Embedding:
        return self.t5.shared

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.patches(pixels).flatten(2).mT

    def encode_prompts(self, features: Tensor, prompts: Sequence[str]) -> Encoded:
        ids, mask = self.tokenize(prompts)
        embeddings, mask = torch.cat([features, self.t5.shared(ids)], 1), F.pad(mask, (features.shape[1], 0), value=1)
        return Encoded(self.t5.encoder(inputs_embeds=embeddings, attention_mask=mask)[0], mask, features.shape[1])

    def target_tokens(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        return self.tokenize(texts)

    def token_logits(self, encoded: Encoded, targets: Tensor, mask: Tensor) -> Tensor:
        return self.t5(encoder_outputs=(encoded.states,), attention_mask=encoded.mask, labels=targets).logits

    def generate_tokens(self, encoded: Encoded, **options: Any) -> Tensor:
        source = BaseModelOutput(last_hidden_state=encoded.states)
        return self.t5.generate(encoder_outputs=source, attention_mask=encoded.mask, **options)[:, 1:]
