"""Passes through LAVIS's or transformers' T5, with fewer operations than its own `forward` takes.

They are most of a training step. None waits for the device. The whole-sequence passes leave padding out of all but the
attention, so it has no meaningful output.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lavis_cl.backbones.search import search
from lavis_cl.backbones.uploads import on_host, upload


class _Packing:
    """Moves between (batch, positions, ...) and (real tokens, ...)."""

    def __init__(self, mask: Tensor) -> None:
        self._shape, self._rows = mask.shape, upload(np.flatnonzero(on_host(mask)), mask.device)
        self._is_full = len(self._rows) == mask.numel()

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self._is_full else flat.index_select(0, self._rows)

    def pad(self, packed: Tensor) -> Tensor:
        if not self._is_full:
            packed = packed.new_zeros(self._shape.numel(), *packed.shape[1:]).index_copy_(0, self._rows, packed)
        return packed.unflatten(0, self._shape)


def encode(encoder: Any, embeddings: Tensor, mask: Tensor, unordered: int = 0) -> Tensor:
    """(batch, positions, width) -> the same. The first `unordered` positions get no position bias, and give none."""
    packing, bias = _Packing(mask), _position_bias(encoder, mask.shape[1], _hidden(mask)[:, None, None], unordered)
    states = _dropped(encoder, packing.pack(embeddings))
    for block in encoder.block:
        states = states + _dropped(encoder, _attend_to_self(block.layer[0], states, packing, bias))
        states = block.layer[1](states)
    return packing.pad(_dropped(encoder, encoder.final_layer_norm(states)))


def decode(t5: Any, inputs: Tensor, mask: Tensor, source: Tensor, source_mask: Tensor) -> Tensor:
    """Logits, (batch, positions, vocabulary), for the token ids `inputs`, whose padding must be at the end."""
    packing, source_bias = _Packing(mask), _hidden(source_mask)[:, None]
    bias = _position_bias(t5.decoder, mask.shape[1], _hidden(mask.new_ones(mask.shape[1], mask.shape[1]).tril()))
    states = _dropped(t5.decoder, t5.decoder.embed_tokens(packing.pack(inputs)))
    for block in t5.decoder.block:
        states = states + _dropped(t5.decoder, _attend_to_self(block.layer[0], states, packing, bias))
        states = states + _dropped(t5.decoder, _attend_to_source(block.layer[1], states, packing, source, source_bias))
        states = block.layer[2](states)
    return packing.pad(_logits(t5, states))


def write(t5: Any, source: Tensor, source_mask: Tensor, end: int, **options: Any) -> Tensor:
    """Ids, (batch, positions), with no start token. The options are those of `search`."""
    decoder = Decoder(t5, source, source_mask, options["max_new_tokens"])
    start = torch.full((len(source), 1), t5.config.decoder_start_token_id, device=source.device)
    options.setdefault("forced_eos_token_id", getattr(t5.config, "forced_eos_token_id", None))
    return search(decoder, start, end, t5.config.pad_token_id, **options)


class Decoder:
    """For `search`. A sample's beams pass for positions of one row when they attend to the source, and so share it."""

    def __init__(self, t5: Any, source: Tensor, source_mask: Tensor, limit: int) -> None:
        """It writes up to `limit` tokens."""
        self._t5, self._bias = t5, _position_bias(t5.decoder, limit, 0.0)
        self._source_bias = _hidden(source_mask)[:, None, None].to(self._bias.dtype)
        attentions = [block.layer[1].EncDecAttention for block in t5.decoder.block]
        self._source = [[_heads(one, project(source)) for project in (one.k, one.v)] for one in attentions]
        self._past: dict[int, list[Tensor]] = {}  # by block: the keys and values of the tokens so far

    def next_logits(self, ids: Tensor) -> Tensor:
        states, length = self._t5.decoder.embed_tokens(ids[:, -1:]), ids.shape[1]
        bias = self._bias[:, :, length - 1 : length, :length].contiguous()
        for index, block in enumerate(self._t5.decoder.block):
            attention, normed = block.layer[0].SelfAttention, block.layer[0].layer_norm(states)
            queries, *seen = (_heads(attention, project(normed)) for project in (attention.q, attention.k, attention.v))
            if index in self._past:
                seen = [torch.cat(pair, dim=2) for pair in zip(self._past[index], seen, strict=True)]
            self._past[index] = seen
            states = states + attention.o(_attend(queries, seen[0], seen[1], bias))

            attention, normed = block.layer[1].EncDecAttention, block.layer[1].layer_norm(states)
            keys, values = self._source[index]
            queries = _heads(attention, attention.q(normed.view(len(keys), -1, normed.shape[-1])))
            states = states + attention.o(_attend(queries, keys, values, self._source_bias)).view_as(states)
            states = block.layer[2](states)
        return _logits(self._t5, states[:, 0])

    def select(self, rows: Tensor) -> None:
        for index, seen in self._past.items():
            self._past[index] = [part.index_select(0, rows) for part in seen]


def _logits(t5: Any, states: Tensor) -> Tensor:
    states = _dropped(t5.decoder, t5.decoder.final_layer_norm(states))
    return t5.lm_head(states * t5.model_dim**-0.5 if scales_output(t5.config) else states)


def scales_output(config: Any) -> bool:
    """Up to transformers 4, one key meant both "tie the head" and "scale the decoder's output"."""
    return getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)


def _dropped(stack: Any, states: Tensor) -> Tensor:
    """A T5 is in training mode only where an adapter trains a copy of all of it."""
    return stack.dropout(states) if stack.training else states


def _hidden(mask: Tensor) -> Tensor:
    """What attention adds to its scores, to see only where `mask` is 1."""
    return torch.where(mask.bool(), 0.0, -torch.inf)


def _position_bias(stack: Any, length: int, hidden: Tensor | float, unordered: int = 0) -> Tensor:
    """(..., heads, positions, positions), with `hidden` added. The first layer holds it for all.

    T5 keeps the heads innermost in memory, and with such a mask CUDA's fused attention falls back to its slow kernel.
    """
    attention = stack.block[0].layer[0].SelfAttention
    bias = attention.compute_bias(length - unordered, length - unordered).contiguous()
    return ((F.pad(bias, (unordered, 0, unordered, 0)) if unordered else bias) + hidden).to(attention.o.weight.dtype)


def _heads(attention: Any, states: Tensor) -> Tensor:
    """(batch, positions, width) -> (batch, heads, positions, a head's width)."""
    return states.unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, dropout: float = 0.0) -> Tensor:
    """With the heads joined again."""
    mixed = F.scaled_dot_product_attention(queries, keys, values, bias.to(queries.dtype), dropout, scale=1.0)
    return mixed.transpose(1, 2).flatten(2)


def _attend_to_self(layer: Any, states: Tensor, packing: _Packing, bias: Tensor) -> Tensor:
    attention, normed = layer.SelfAttention, layer.layer_norm(states)
    queries, keys, values = (
        _heads(attention, packing.pad(project(normed))) for project in (attention.q, attention.k, attention.v)
    )
    return attention.o(packing.pack(_attend(queries, keys, values, bias, attention.dropout * attention.training)))


def _attend_to_source(layer: Any, states: Tensor, packing: _Packing, source: Tensor, bias: Tensor) -> Tensor:
    """q . (K x) = (K^T q) . x, and likewise for V: so K and V act on the few targets, and not on the long source."""
    attention = layer.EncDecAttention
    to_keys, to_values = (linear.weight.unflatten(0, (attention.n_heads, -1)) for linear in (attention.k, attention.v))
    queries = attention.q(layer.layer_norm(states)).unflatten(-1, (attention.n_heads, -1))
    queries = packing.pad(torch.einsum("thk,hkw->thw", queries, to_keys))
    weights = (queries.flatten(1, 2) @ source.mT + bias).softmax(-1)
    weights = F.dropout(weights, attention.dropout) if attention.training else weights
    mixed = packing.pack((weights @ source).view_as(queries))
    return attention.o(torch.einsum("thw,hkw->thk", mixed, to_values).flatten(1))
