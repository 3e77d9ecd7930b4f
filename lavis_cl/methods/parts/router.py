"""Chooses an expert from the question's text."""

import random
import re
import zlib
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

BUCKETS = 8192
BATCH_SIZE = 64
WORD_DROPOUT = 0.1
_PADDING, _START = 0, 1
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese: each character is a word


def words(question: str) -> list[str]:
    """Case, spacing and punctuation are dropped: they would tell generated questions from real ones."""
    return re.findall(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+", question.casefold())


class LstmRouter(nn.Module):
    """Word embedding, one LSTM layer, the maximum over positions, and one linear output per expert.

    Words are hashed, so a later task's words need no new rows and no vocabulary of old questions is kept.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BUCKETS, width, padding_idx=_PADDING)
        nn.init.zeros_(self.embedding.weight)  # a word that training never met carries no signal
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.outputs = nn.ModuleList()

    def add_expert(self) -> None:
        self.outputs.append(nn.Linear(self.lstm.hidden_size, 1).to(self.embedding.weight.device))

    def forward(self, questions: Sequence[str]) -> Tensor:
        """Logits, (batch, experts)."""
        rows = [[_START, *(2 + zlib.crc32(word.encode()) % (BUCKETS - 2) for word in words(q))] for q in questions]
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self.embedding.weight.device)
        is_padding = ids == _PADDING
        if self.training:
            ids = ids.masked_fill(torch.rand(ids.shape, device=ids.device) < WORD_DROPOUT, _PADDING)
        with torch.autocast(ids.device.type, enabled=False):
            states, _ = self.lstm(self.embedding(ids))
            pooled = states.masked_fill(is_padding[..., None], -torch.inf).amax(1)
            return torch.cat([output(pooled) for output in self.outputs], dim=1)

    def probabilities(self, questions: Sequence[str]) -> Tensor:
        return self(questions).softmax(1)

    def route(self, questions: Sequence[str]) -> list[int]:
        return self(questions).argmax(1).tolist()

    def losses(self, questions_by_expert: Sequence[Sequence[str]], steps: int, splice: int = 0) -> Iterator[Tensor]:
        """Cross-entropy on `steps` batches that draw the experts evenly, however many questions each has."""
        experts = [expert for expert, questions in enumerate(questions_by_expert) if questions]
        for _ in range(steps):
            labels = random.choices(experts, k=BATCH_SIZE)
            batch = [random.choice(questions_by_expert[label]) for label in labels]
            if splice:
                batch = [spliced(question, random.choice(questions_by_expert[-1]), splice) for question in batch]
            logits = self(batch)
            yield F.cross_entropy(logits, torch.tensor(labels, device=logits.device))


def spliced(question: str, real: str, most: int) -> str:
    """Inserts a run of up to `most` words from a real question, and spares both openings, which tell the task.

    Generated questions are plainer than real ones, so the router would else send all that is wordy to the newest task.
    """
    own, other = words(question), words(real)
    run = other[max(2, random.randrange(len(other) or 1)) :][: random.randint(0, most)]
    place = random.randint(min(3, len(own)), len(own))
    return " ".join([*own[:place], *run, *own[place:]])
