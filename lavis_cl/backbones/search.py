"""Greedy decoding, sampling and beam search, by the rules of transformers 4.26, which LAVIS's models decode with.

Later releases changed two rules of beam search: the length of a beam that is cut off, and when to stop. With their
`generate`, the same weights would give other answers on the two stacks. And 4.26's own search waits for the device
several times for each sample and token, where this one waits once for each token.
"""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    ForcedEOSTokenLogitsProcessor,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
)

from lavis_cl.errors import UserError


class Decoder(Protocol):
    """A model that is writing. It starts with one row for each sample."""

    def next_logits(self, ids: Tensor) -> Tensor:
        """(rows, start token and tokens so far) -> (rows, vocabulary). `ids` is one token longer in each call."""

    def select(self, rows: Tensor) -> None:
        """Goes on from these rows. Each sample keeps its place, and has as many rows as every other."""


def search(
    decoder: Decoder,
    start: Tensor,
    end: int,
    pad: int,
    *,
    max_new_tokens: int,
    num_beams: int = 1,
    length_penalty: float = 1.0,
    repetition_penalty: float = 1.0,
    do_sample: bool = False,
    temperature: float = 1.0,
    logits_processor: Sequence[Any] = (),
    forced_eos_token_id: int | None = None,
    **others: Any,
) -> Tensor:
    """Ids, (batch, positions), that follow `start`, (batch, 1). The options mean what they do in `generate`."""
    if unknown := [key for key, value in others.items() if (key, value) != ("top_k", 0)]:
        raise UserError(f"this backbone cannot decode with {', '.join(unknown)}")
    if do_sample and num_beams > 1:
        raise UserError("this backbone cannot sample with more than one beam")
    adjust: Any = []
    if repetition_penalty != 1:
        adjust.append(RepetitionPenaltyLogitsProcessor(float(repetition_penalty)))
    if forced_eos_token_id is not None:
        adjust.append(ForcedEOSTokenLogitsProcessor(max_new_tokens + 1, forced_eos_token_id))
    adjust += logits_processor
    if do_sample:
        adjust.append(TemperatureLogitsWarper(float(temperature)))
    adjust = LogitsProcessorList(adjust)
    if num_beams > 1:
        return _with_beams(decoder, start, end, pad, max_new_tokens, adjust, num_beams, length_penalty)
    ids, done = start, torch.zeros_like(start, dtype=torch.bool)
    while ids.shape[1] <= max_new_tokens and not done.all():
        logits = adjust(ids, decoder.next_logits(ids).float())
        tokens = logits.softmax(1).multinomial(1) if do_sample else logits.argmax(1, keepdim=True)
        ids, done = torch.cat([ids, tokens.masked_fill(done, pad)], dim=1), done | (tokens == end)
    return ids[:, 1:]


OPTIONS = {*inspect.getfullargspec(search).kwonlyargs, "top_k"}


def _with_beams(
    decoder: Decoder, start: Tensor, end: int, pad: int, limit: int, adjust: Any, beams: int, length_penalty: float
) -> Tensor:
    """A text's score is its summed log-probability / length ** length_penalty."""
    batch, samples = len(start), torch.arange(len(start), device=start.device)[:, None]
    ids, sums = start, torch.zeros(batch, 1, device=start.device)  # of the open beams
    texts = start.new_full((batch, beams, limit), pad)  # the best that have ended, and their scores, in order
    scores = torch.full((batch, beams), -torch.inf, dtype=torch.float64, device=start.device)
    done = torch.zeros_like(start, dtype=torch.bool)

    def keep_best(new_texts: Tensor, new_scores: Tensor) -> tuple[Tensor, Tensor]:
        padded = F.pad(new_texts[..., 1:], (0, limit + 1 - new_texts.shape[2]), value=pad)
        best = torch.cat([scores, new_scores.masked_fill(done, -torch.inf)], dim=1).topk(beams)
        return torch.cat([texts, padded], dim=1)[samples, best.indices], best.values

    for length in range(1, limit + 1):
        log_probs = adjust(ids, decoder.next_logits(ids).float().log_softmax(1))
        # Twice as many as there are beams, so that enough stay open even if every beam ends.
        best = (log_probs + sums.view(-1, 1)).view(batch, -1).topk(2 * beams)
        rows, tokens = best.indices // log_probs.shape[1] + samples * sums.shape[1], best.indices % log_probs.shape[1]
        longer, ends = torch.cat([ids[rows], tokens[..., None]], dim=2), tokens == end
        scored = best.values.double() / length**length_penalty
        texts, scores = keep_best(longer[:, :beams], scored.masked_fill(~ends, -torch.inf)[:, :beams])
        done |= scores[:, -1:] >= scored[:, :1]  # the best candidate counts, even where it has just ended
        still_open = ends.long().argsort(dim=1, stable=True)[:, :beams]
        ids, sums = longer[samples, still_open].flatten(0, 1), best.values[samples, still_open]
        if done.all() or length == limit:
            break
        decoder.select(rows[samples, still_open].flatten())
    # A beam that is cut off counts as if its end token came next.
    texts, _ = keep_best(ids.unflatten(0, (batch, beams)), sums.double() / (limit + 1) ** length_penalty)
    is_end = (texts[:, 0] == end).long()
    return texts[:, 0, : int((is_end.cumsum(1) - is_end == 0).sum(1).max())]
