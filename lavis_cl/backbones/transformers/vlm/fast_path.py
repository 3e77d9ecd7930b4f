"""Our own passes through a stock model. They call its language model, its head and, where it trains, the projector.

An image's features are then the prefix of `prefixes.py`, which can be cached. `StockPath` has the same methods.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lavis_cl.backbones.adapters import Adapters
from lavis_cl.backbones.base import Encoded, Summary
from lavis_cl.backbones.decoder_only import summary_of
from lavis_cl.backbones.search import search
from lavis_cl.backbones.transformers.vlm.attention import accept_after_images
from lavis_cl.backbones.transformers.vlm.bare_images import BareImages, DecoderAfterImages
from lavis_cl.backbones.transformers.vlm.chat import Chat
from lavis_cl.backbones.transformers.vlm.loading import UnsupportedModel
from lavis_cl.backbones.transformers.vlm.packing import read_packed
from lavis_cl.backbones.transformers.vlm.passes import Decoder, Prompts, as_prompts, read_whole
from lavis_cl.backbones.transformers.vlm.prefixes import TEXT_ONLY, Prefix, prefix_length, run_stock, text_only_prefix
from lavis_cl.backbones.uploads import on_host, padded_table, upload, upload_mask
from lavis_cl.backbones.vlm_settings import VlmSettings


class FastPath:
    def __init__(
        self,
        model: Any,
        chat: Chat,
        adapters: Adapters,
        projector: nn.Module | None,
        settings: VlmSettings,
        dtype: torch.dtype,
        example: Prefix,
    ) -> None:
        """`projector` is given where it trains. `example` is any image's prefix."""
        self._model, self._language, self._chat, self._adapters = model, model.get_decoder(), chat, adapters
        self._projector, self._dtype, self._example = projector, dtype, example
        self._can_share = _attends_to_all(self._language.config)
        self._can_pack = self._can_share and accept_after_images(model)
        self._bare_images: BareImages | None = None  # where adapters act on the text alone
        if not settings.adapt_image_tokens:
            if not self._can_pack:
                raise UnsupportedModel("not all its layers attend to all tokens, and model.adapt_image_tokens is false")
            self._bare_images = BareImages(self._language, adapters, dtype, settings.image_memory_gb)

    def prefix(self, inputs: dict[str, Tensor]) -> Prefix:
        """From what `Processor` gives."""
        if TEXT_ONLY in inputs:
            ids = torch.tensor(self._chat.opening_ids(), device=self._example["states"].device)
            return text_only_prefix(self._embed(ids), self._example)
        return run_stock(self._model, inputs, self._chat, self._projector)[0]

    def prefix_length(self, prefix: Prefix) -> int:
        return prefix_length(prefix)

    def describe(self, prefix: Prefix) -> Tensor:
        """The mean of what the projector is given for the image, or without one, of what the language model is."""
        return prefix["projector_input" if self._projector else "states"].float().flatten(0, -2).mean(0)

    def encode(self, prefixes: Sequence[Prefix], texts: Sequence[list[int]], states: Tensor, mask: Tensor) -> Prompts:
        """`states` and `mask` are those of `texts`."""
        distinct = {id(prefix): prefix for prefix in prefixes}
        by_image = {key: self._prefix_states(prefix) for key, prefix in distinct.items()}
        rows = [by_image[id(prefix)] for prefix in prefixes]
        images = pad_sequence(rows, True, padding_side="left")
        image_mask = padded_table([[1] * len(row) for row in rows], 0)[:, ::-1]
        mask = upload_mask(np.concatenate([image_mask, on_host(mask)], axis=1), states.device)
        states = torch.cat([images, states], dim=1)
        return Prompts(states, mask, images.shape[1], prefixes, states)

    def token_logits(self, encoded: Encoded, targets: Tensor, mask: Tensor) -> Tensor:
        prompts, device = as_prompts(encoded, Prompts), targets.device
        states = torch.cat([prompts.states, self._embed(targets[:, :-1])], dim=1)
        asked = on_host(prompts.mask)
        written = np.maximum.accumulate(on_host(mask)[:, ::-1], axis=1)[:, ::-1]  # with a conversation's questions
        whole_mask = np.concatenate([asked, written[:, 1:]], axis=1)  # a text's last token predicts nothing
        steps = np.arange(targets.shape[1]) * written - 1
        # A parallel adapter may treat each row differently, its image included.
        if self._bare_images or (self._can_pack and not self._adapters.branches):
            wanted = asked[:, prompts.text_start :].sum(1, keepdims=True) + steps
            outputs = read_packed(self._language, prompts, states, whole_mask, wanted, self._bare_images)
        else:
            outputs, _ = read_whole(self._language, prompts.prefixes, states, upload_mask(whole_mask, device))
            places = upload(asked.sum(1, keepdims=True) + steps, device)
            outputs = outputs.take_along_dim(places[..., None], dim=1)
        return self._model.get_output_embeddings()(outputs)

    def summarize(self, encoded: Encoded) -> Summary:
        prompts = as_prompts(encoded, Prompts)
        if self._bare_images:
            asked = on_host(prompts.mask)
            lengths = asked[:, prompts.text_start :].sum(1, keepdims=True)
            wanted = np.minimum(np.arange(lengths.max()), lengths - 1)
            texts = read_packed(self._language, prompts, prompts.states, asked, wanted, self._bare_images)
            text_mask = upload(np.arange(lengths.max()) < lengths, texts.device)
            images = [image.outputs for image in self._bare_images.read(prompts.prefixes)]
            outputs = torch.cat([pad_sequence(images, True, padding_side="left"), texts], dim=1)
            mask = torch.cat([prompts.mask[:, : prompts.text_start], text_mask], dim=1)
        else:
            outputs, mask = read_whole(self._language, prompts.prefixes, prompts.states, prompts.mask)
        is_image = mask.cumsum(1) <= prompts.mask[:, : prompts.visual_positions].sum(1, keepdim=True)
        return summary_of(outputs, mask * is_image, mask * ~is_image)

    def generate(self, encoded: Encoded, end_ids: Sequence[int], **options: Any) -> Tensor:
        start = torch.full((len(encoded.mask), 1), self._chat.image_id, device=encoded.mask.device)
        return search(self.decoder(encoded, end_ids), start, end_ids[0], end_ids[0], **options)

    def decoder(self, encoded: Encoded, end_ids: Sequence[int]) -> Decoder:
        """A parallel adapter may treat a prefix differently for each question."""
        prompts = as_prompts(encoded, Prompts)
        if self._bare_images:
            return DecoderAfterImages(self._model, prompts, end_ids, self._bare_images)
        return Decoder(self._model, prompts, end_ids, self._can_share and not self._adapters.branches)

    def _prefix_states(self, prefix: Prefix) -> Tensor:
        states = prefix["states"].to(self._dtype)
        if self._projector is None or TEXT_ONLY in prefix:
            return states
        projected = self._projector(prefix["projector_input"])
        return torch.cat([projected.flatten(0, -2).to(states), states])[prefix["order"]]

    def _embed(self, ids: Tensor) -> Tensor:
        return self._model.get_input_embeddings()(ids).to(self._dtype)


def _attends_to_all(config: Any) -> bool:
    """A shared prefix leaves padding between image and text, which a window or a recurrent layer would count."""
    kinds = set(getattr(config, "layer_types", None) or ())
    return kinds == {"full_attention"} if kinds else not getattr(config, "sliding_window", None)
