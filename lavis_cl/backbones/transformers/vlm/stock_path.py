"""For a model that our own passes cannot drive: its own `forward` and `generate`, from the pixels each time.

An image's features are then what its processor gives, with the tokens cut off where the question begins.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from lavis_cl.backbones.adapters import Adapters
from lavis_cl.backbones.base import Encoded, Summary
from lavis_cl.backbones.decoder_only import summary_of
from lavis_cl.backbones.transformers.vlm.chat import Chat
from lavis_cl.backbones.transformers.vlm.loading import UnsupportedModel
from lavis_cl.backbones.transformers.vlm.passes import WithPrefixes, as_prompts
from lavis_cl.backbones.transformers.vlm.prefixes import TEXT_ONLY, Prefix, Reached, prefix_ids
from lavis_cl.backbones.vlm_settings import VlmSettings

Inputs = dict[str, Tensor]


@dataclass
class StockPrompts(WithPrefixes):
    """`states` has the text's embeddings alone, after any soft tokens that `extend` has put there."""

    texts: Sequence[list[int]] = ()

    @property
    def soft_tokens(self) -> Tensor:
        return self.states[:, : -max(map(len, self.texts))]


class _AfterPrompt(LogitsProcessor):
    """Our own processors expect one start token in the prompt's place."""

    def __init__(self, processors: Sequence[Any], prompt_length: int) -> None:
        self._processors, self._start = LogitsProcessorList(processors), prompt_length - 1

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return self._processors(input_ids[:, self._start :], scores)


class StockPath:
    def __init__(
        self,
        model: Any,
        chat: Chat,
        adapters: Adapters,
        projector: nn.Module | None,
        end_ids: Sequence[int],
        settings: VlmSettings,
        trial: Inputs,
    ) -> None:
        """`projector` is given where it trains. `trial` is what the processor gives for any image."""
        self._model, self._chat, self._adapters, self._projector = model, chat, adapters, projector
        self._pad_id, self._adapts_images = end_ids[0], settings.adapt_image_tokens
        model.generation_config = GenerationConfig(eos_token_id=list(end_ids), pad_token_id=self._pad_id)
        by_token = {name: value for name, value in trial.items() if value.shape == trial["input_ids"].shape}
        self._unused = by_token.keys() & {"labels"}
        # The other inputs that have a value for each token, with that of a question's tokens and that of an answer's.
        self._marks = {
            name: (int(value[0, -1]),) * 2 for name, value in by_token.items() if name not in ("input_ids", "labels")
        }
        self._marks["attention_mask"] = (1, 1)
        if "token_type_ids" in trial and not trial["token_type_ids"].any():  # they mark no image, and so the answer
            self._marks["token_type_ids"] = (0, 1)

    def prefix(self, inputs: Inputs) -> Prefix:
        """From what `Processor` gives."""
        if TEXT_ONLY in inputs:
            ids = torch.tensor(self._chat.opening_ids(), dtype=torch.long, device=self._model.device)
            marks = {name: torch.full_like(ids, asked) for name, (asked, _) in self._marks.items()}
            return inputs | marks | {"input_ids": ids}
        ids = prefix_ids(inputs, self._chat)
        marks = {name: inputs.get(name, torch.ones_like(inputs["input_ids"]))[0, : len(ids)] for name in self._marks}
        return {name: value for name, value in inputs.items() if name not in self._unused} | marks | {"input_ids": ids}

    def prefix_length(self, prefix: Prefix) -> int:
        return len(prefix["input_ids"])

    @torch.no_grad()
    def describe(self, prefix: Prefix) -> Tensor:
        """The mean of what the projector is given for the image, or without one, of what the language model is."""
        given = []

        def note(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
            given.append([*arguments, *keywords.values()][0] if self._projector else keywords.get("inputs_embeds"))
            raise Reached

        module = self._projector or self._model.get_decoder()
        with self._adapters.suspended(), module.register_forward_pre_hook(note, with_kwargs=True), suppress(Reached):
            self._model(**self._inputs([prefix], [[]], None, "right"), use_cache=False)
        if not given or given[0] is None:
            raise UnsupportedModel("its language model does not read the image as tokens")
        return given[0].float().flatten(0, -2).mean(0)

    def encode(self, prefixes: Sequence[Prefix], texts: Sequence[list[int]], states: Tensor, mask: Tensor) -> Encoded:
        """`states` and `mask` are those of `texts`."""
        return StockPrompts(states, mask, 0, prefixes, texts)

    def token_logits(self, encoded: Encoded, targets: Tensor, mask: Tensor) -> Tensor:
        prompts = as_prompts(encoded, StockPrompts)
        # A model that has written an image's placeholder would look for one more image, on reading that again.
        is_placeholder = targets[:, :-1] == getattr(self._model.config, "image_token_id", self._chat.image_id)
        answers = targets[:, :-1].masked_fill(is_placeholder, self._pad_id)
        places = self._lengths(prompts)[1][:, None] - 1 + torch.arange(targets.shape[1], device=targets.device)
        return self._forward(prompts, answers, lambda states: states.take_along_dim(places[..., None], dim=1))

    def summarize(self, encoded: Encoded) -> Summary:
        prompts, outputs = as_prompts(encoded, StockPrompts), []

        def keep(states: Tensor) -> Tensor:
            outputs.append(states)
            return states[:, :1]

        self._forward(prompts, None, keep)
        index = torch.arange(outputs[0].shape[1], device=outputs[0].device)
        in_image, in_prompt = (index < lengths[:, None] for lengths in self._lengths(prompts))
        return summary_of(outputs[0], in_image, in_prompt & ~in_image)

    def generate(
        self, encoded: Encoded, end_ids: Sequence[int], logits_processor: Sequence[Any] = (), **options: Any
    ) -> Tensor:
        prompts = as_prompts(encoded, StockPrompts)
        inputs = self._inputs(prompts.prefixes, self._texts(prompts), None, "left")
        length, beams = inputs["input_ids"].shape[1], options.get("num_beams", 1)
        in_prefix, in_prompt = self._lengths(prompts)
        starts = (length - in_prompt + in_prefix).repeat_interleave(beams)
        adjust = LogitsProcessorList([_AfterPrompt(logits_processor, length)])
        with ExitStack() as first_pass, self._model.register_forward_hook(lambda *_: first_pass.close()):
            first_pass.enter_context(self._reading(prompts.soft_tokens.repeat_interleave(beams, 0), starts, length))
            ids = self._model.generate(**inputs, **options, eos_token_id=end_ids, logits_processor=adjust)[:, length:]
        return ids.masked_fill(torch.isin(ids, ids.new_tensor(end_ids)), end_ids[0])

    def _forward(self, prompts: StockPrompts, answers: Tensor | None, choose: Callable[[Tensor], Tensor]) -> Tensor:
        """The logits, for those of the last layer's states that `choose` returns."""
        inputs = self._inputs(prompts.prefixes, self._texts(prompts), answers, "right")
        with (
            self._reading(prompts.soft_tokens, self._lengths(prompts)[0], inputs["input_ids"].shape[1]),
            self._model.get_output_embeddings().register_forward_pre_hook(lambda _, given: choose(given[0])),
        ):
            return self._model(**inputs, use_cache=False).logits

    @contextmanager
    def _reading(self, soft_tokens: Tensor, text_starts: Tensor, length: int) -> Iterator[None]:
        """For one pass over rows of `length` tokens. As in the fast path, adapters start at the prefix's last."""
        index = torch.arange(length, device=text_starts.device)

        def insert(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
            places = (text_starts[:, None] + index[: soft_tokens.shape[1]])[..., None].expand_as(soft_tokens)
            states = keywords["inputs_embeds"]
            keywords["inputs_embeds"] = states.scatter(1, places, soft_tokens.to(states))

        with ExitStack() as hooks:
            if not self._adapts_images:
                hooks.enter_context(self._adapters.only_at(index >= text_starts[:, None] - 1))
            if soft_tokens.shape[1]:
                hooks.enter_context(self._model.get_decoder().register_forward_pre_hook(insert, with_kwargs=True))
            yield

    def _texts(self, prompts: StockPrompts) -> list[list[int]]:
        """With a stand-in for each soft token."""
        return [text[:1] * prompts.soft_tokens.shape[1] + text for text in prompts.texts]

    def _lengths(self, prompts: StockPrompts) -> tuple[Tensor, Tensor]:
        """Of each row's prefix, and of its whole prompt."""
        prefixes = prompts.mask.new_tensor([len(prefix["input_ids"]) for prefix in prompts.prefixes])
        return prefixes, prefixes + prompts.mask.sum(1)

    def _inputs(
        self, prefixes: Sequence[Prefix], texts: Sequence[list[int]], answers: Tensor | None, padding: str
    ) -> Inputs:
        """As the processor makes them for a batch."""
        rows: dict[str, list[Tensor]] = {name: [] for name in ("input_ids", *self._marks)}
        for row, prefix in enumerate(prefixes):
            text = prefix["input_ids"].new_tensor(texts[row])
            answer = text[:0] if answers is None else answers[row]
            rows["input_ids"].append(torch.cat([prefix["input_ids"], text, answer]))
            for name, (asked, written) in self._marks.items():
                parts = [prefix[name], torch.full_like(text, asked), torch.full_like(answer, written)]
                rows[name].append(torch.cat(parts))
        inputs = {
            name: pad_sequence(values, True, self._pad_id if name == "input_ids" else 0, padding)
            for name, values in rows.items()
        }
        images = [prefix for prefix in prefixes if TEXT_ONLY not in prefix]
        of_images = {name for image in images for name in image if name not in inputs}
        return inputs | {name: _joined([image[name] for image in images]) for name in of_images}


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Along the first axis. The others, such as the number of tiles or the height, are filled up with zeros."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        lacking = [most - size for most, size in zip(largest, tensor.shape[1:], strict=True)]
        padded.append(F.pad(tensor, [side for count in reversed(lacking) for side in (0, count)]))
    return torch.cat(padded)
