"""What the language models without an encoder share. Their encoded states are only their input embeddings."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from lavis_cl.backbones.base import Encoded, Summary, masked_mean

E = TypeVar("E", bound=Encoded)


def without_gaps(states: Tensor, mask: Tensor, padding: str) -> tuple[Tensor, Tensor]:
    """Both, with all of each row's padding moved to the "left" or to the "right"."""
    mask, order = mask.sort(dim=1, descending=padding == "right", stable=True)
    return states.take_along_dim(order[..., None], dim=1), mask


def summary_of(outputs: Tensor, is_image: Tensor, is_text: Tensor) -> Summary:
    """From the last layer's states. Only the text has seen both image and question, so it stands for the whole too."""
    question = masked_mean(outputs, is_text)
    return Summary(question, question, masked_mean(outputs, is_image))


def with_soft_token(encoded: E, vectors: Tensor) -> E:
    """Puts the vectors between image and text, at the mean length of the text's embeddings. After the text they would
    part the prompt from its answer, and a last layer's states are far longer than any embedding."""
    split, states, mask = encoded.visual_positions, encoded.states, encoded.mask
    length = masked_mean(states[:, split:].detach().norm(dim=-1), mask[:, split:])
    token = (torch.nn.functional.normalize(vectors.float(), dim=-1) * length[:, None]).to(states)
    return replace(
        encoded,
        states=torch.cat([states[:, :split], token[:, None], states[:, split:]], dim=1),
        mask=torch.cat([mask[:, :split], mask.new_ones(len(mask), 1), mask[:, split:]], dim=1),
    )
