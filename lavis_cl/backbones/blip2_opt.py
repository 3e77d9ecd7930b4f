"""BLIP-2 with OPT as its language model. OPT has no encoder, so the fused states are its input embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from lavis.models.blip2_models.modeling_opt import OPTConfig, OPTForCausalLM
from tokenizers.processors import TemplateProcessing
from torch import Tensor
from transformers import GPT2TokenizerFast

from lavis_cl.backbones.base import Fused
from lavis_cl.backbones.blip2 import Blip2Backbone, Blip2Settings
from lavis_cl.errors import UserError

_START, _END = "</s>", "\n"  # of a prompt, and of what BLIP-2 writes


@dataclass
class Blip2OPTSettings(Blip2Settings):
    opt_model: str = ""
    opt_config: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_parts("opt", OPTConfig)


def _padded_left(fused: Fused) -> Fused:
    """So that every row's text goes on from the last position."""
    mask, order = fused.mask.sort(dim=1, stable=True)
    return Fused(fused.states.take_along_dim(order[..., None], dim=1), mask)


class _ContinuingOPT(OPTForCausalLM):
    """The prompt is in `source`, and one unread token stands for it in `input_ids`. Else the length penalty would
    count the prompt with its padding, and an answer would depend on the rest of the batch."""

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, source: Fused, past_key_values: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        beams = len(input_ids) // len(source.mask)
        mask = F.pad(source.mask.repeat_interleave(beams, dim=0), (0, input_ids.shape[1] - 1), value=1)
        if past_key_values is None:
            return {"inputs_embeds": source.states.repeat_interleave(beams, dim=0), "attention_mask": mask}
        return {"input_ids": input_ids[:, -1:], "attention_mask": mask, "past_key_values": past_key_values}


class Blip2OPTBackbone(Blip2Backbone):
    Settings = Blip2OPTSettings
    LANGUAGE = "opt"
    LANGUAGE_LAYERS = r"opt_model\..*\.(self_attn\.[qkv]_proj|fc[12])"
    LANGUAGE_DTYPE = torch.float16
    LanguageModel = _ContinuingOPT
    Tokenizer = GPT2TokenizerFast
    opt_model: Any

    def __init__(self, settings: Blip2OPTSettings) -> None:
        super().__init__(settings)
        self.opt_model.config.use_cache = True
        (self.end_token_id,) = self.tokenizer.encode(_END, add_special_tokens=False)
        start = (_START, self.tokenizer.convert_tokens_to_ids(_START))
        self.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{_START} $A", special_tokens=[start])
        self.tokenizer.padding_side = "right"

    def require_adapted_states(self) -> None:
        if self.settings.adapter_placement == "language_model":
            raise UserError("with OPT, this method needs adapters in the Q-Former; change model.adapter_placement")

    def _encode(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        return embeddings

    def target_tokens(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        ids, mask = self.tokenize(["".join(f" {word}" for word in text.split()) + _END for text in texts])
        return ids[:, 1:], mask[:, 1:]

    def token_logits(self, fused: Fused, targets: Tensor, mask: Tensor) -> Tensor:
        prompt = _padded_left(fused)
        states = self.opt_model.model.decoder(
            inputs_embeds=torch.cat([prompt.states, self.token_embeddings(targets[:, :-1])], dim=1),
            attention_mask=torch.cat([prompt.mask, mask[:, :-1]], dim=1),
            use_cache=False,
        ).last_hidden_state
        return self.opt_model.lm_head(states[:, -targets.shape[1] :])

    def search_tokens(self, fused: Fused, **options: Any) -> Tensor:
        return self.opt_model.generate(
            input_ids=torch.full((len(fused.mask), 1), self.tokenizer.eos_token_id, device=self.device),
            source=_padded_left(fused),
            eos_token_id=self.end_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
            **options,
        )[:, 1:]
