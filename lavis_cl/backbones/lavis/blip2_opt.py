"""BLIP-2 with LAVIS's OPT."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from lavis.models.blip2_models.modeling_opt import OPTConfig, OPTForCausalLM
from torch import Tensor
from transformers import GPT2TokenizerFast

from lavis_cl.backbones.base import Encoded
from lavis_cl.backbones.blip2.opt import Blip2WithOPT, padded_left
from lavis_cl.backbones.blip2.settings import OPTSettings
from lavis_cl.backbones.lavis.blip2 import LavisBlip2, vision_sizes


@dataclass
class Blip2OPTSettings(OPTSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_parts("opt", **vision_sizes(), opt_config=OPTConfig().to_dict())


class _ContinuingOPT(OPTForCausalLM):
    """The prompt is in `source`, and one unread token stands for it in `input_ids`. Else the length penalty would
    count the prompt with its padding, and an answer would depend on the rest of the batch."""

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, source: Encoded, past_key_values: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        beams = len(input_ids) // len(source.mask)
        mask = F.pad(source.mask.repeat_interleave(beams, dim=0), (0, input_ids.shape[1] - 1), value=1)
        if past_key_values is None:
            return {"inputs_embeds": source.states.repeat_interleave(beams, dim=0), "attention_mask": mask}
        return {"input_ids": input_ids[:, -1:], "attention_mask": mask, "past_key_values": past_key_values}


class Blip2OPTBackbone(Blip2WithOPT, LavisBlip2):
    Settings = Blip2OPTSettings
    LanguageModel = _ContinuingOPT
    Tokenizer = GPT2TokenizerFast
    opt_model: Any

    def generate_tokens(self, encoded: Encoded, **options: Any) -> Tensor:
        return self.opt_model.generate(
            input_ids=torch.full((len(encoded.mask), 1), self.tokenizer.eos_token_id, device=self.device),
            source=padded_left(encoded),
            eos_token_id=self.end_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
            **options,
        )[:, 1:]
