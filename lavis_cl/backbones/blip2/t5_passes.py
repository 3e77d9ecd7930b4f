"""Whole-sequence passes through LAVIS's or transformers' T5, with fewer operations than its own `forward` takes.

They are most of a training step. Padding is left out of all but the attention, and so has no meaningful output.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _Packing:
    """Moves between (batch, positions, ...) and (real tokens, ...)."""

    def __init__(self, mask: Tensor) -> None:
        self._shape, self._rows = mask.shape, mask.flatten().nonzero().squeeze(1)
        self._is_full = len(self._rows) == mask.numel()

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self._is_full else flat.index_select(0, self._rows)

    def pad(self, packed: Tensor) -> Tensor:
        if not self._is_full:
            packed = packed.new_zeros(self._shape.numel(), *packed.shape[1:]).index_copy_(0, self._rows, packed)
        return packed.unflatten(0, self._shape)


def encode(encoder: Any, embeddings: Tensor, mask: Tensor) -> Tensor:
    """(batch, positions, width) -> the same."""
    packing, bias = _Packing(mask), _position_bias(encoder, mask) + _hidden(mask)[:, None, None]
    states = packing.pack(embeddings)
    for block in encoder.block:
        states = states + _attend_to_self(block.layer[0], states, packing, bias)
        states = block.layer[1](states)
    return packing.pad(encoder.final_layer_norm(states))


def decode(t5: Any, inputs: Tensor, mask: Tensor, source: Tensor, source_mask: Tensor) -> Tensor:
    """Logits, (batch, positions, vocabulary), for the token ids `inputs`, whose padding must be at the end."""
    packing, bias, source_bias = _Packing(mask), _position_bias(t5.decoder, mask), _hidden(source_mask)[:, None]
    bias = bias + _hidden(bias.new_ones(bias.shape[2:]).tril())
    states = t5.decoder.embed_tokens(packing.pack(inputs))
    for block in t5.decoder.block:
        states = states + _attend_to_self(block.layer[0], states, packing, bias)
        states = states + _attend_to_source(block.layer[1], states, packing, source, source_bias)
        states = block.layer[2](states)
    states = t5.decoder.final_layer_norm(states)
    return packing.pad(t5.lm_head(states * t5.model_dim**-0.5 if scales_output(t5.config) else states))


def scales_output(config: Any) -> bool:
    """Up to transformers 4, one key meant both "tie the head" and "scale the decoder's output"."""
    return getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)


def _hidden(mask: Tensor) -> Tensor:
    """What attention adds to its scores, to see only where `mask` is 1."""
    return torch.where(mask.bool(), 0.0, -torch.inf)


def _position_bias(stack: Any, mask: Tensor) -> Tensor:
    """(1, heads, positions, positions). The first layer holds it for all."""
    return stack.block[0].layer[0].SelfAttention.compute_bias(mask.shape[1], mask.shape[1])


def _attend_to_self(layer: Any, states: Tensor, packing: _Packing, bias: Tensor) -> Tensor:
    attention, normed = layer.SelfAttention, layer.layer_norm(states)
    queries, keys, values = (
        packing.pad(project(normed)).unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)
        for project in (attention.q, attention.k, attention.v)
    )
    mixed = F.scaled_dot_product_attention(queries, keys, values, bias.to(queries.dtype), scale=1.0)
    return attention.o(packing.pack(mixed.transpose(1, 2).flatten(2)))


def _attend_to_source(layer: Any, states: Tensor, packing: _Packing, source: Tensor, bias: Tensor) -> Tensor:
    """q . (K x) = (K^T q) . x, and likewise for V: so K and V act on the few targets, and not on the long source."""
    attention = layer.EncDecAttention
    to_keys, to_values = (linear.weight.unflatten(0, (attention.n_heads, -1)) for linear in (attention.k, attention.v))
    queries = attention.q(layer.layer_norm(states)).unflatten(-1, (attention.n_heads, -1))
    queries = packing.pad(torch.einsum("thk,hkw->thw", queries, to_keys))
    weights = (queries.flatten(1, 2) @ source.mT + bias).softmax(-1)
    mixed = packing.pack((weights @ source).view_as(queries))
    return attention.o(torch.einsum("thw,hkw->thk", mixed, to_values).flatten(1))
