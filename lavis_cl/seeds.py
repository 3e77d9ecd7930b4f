"""Random choices that depend only on what they are for, never on what ran before."""

import hashlib
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

_rows: ContextVar[Sequence[random.Random]] = ContextVar("rows", default=())


def stable_hash(*parts: str | int) -> int:
    """A 63-bit number that is the same in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8], "big") >> 1


def short_hash(content: object) -> str:
    """For the name of a folder."""
    return hashlib.sha256(repr(content).encode()).hexdigest()[:8]


def _seed_cpu(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_everything(*parts: str | int) -> None:
    _seed_cpu(stable_hash(*parts))
    torch.cuda.manual_seed_all(stable_hash(*parts))


@contextmanager
def seeded(*parts: str | int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the generators of the CPU, and of `device`, for the block, and then puts them back as they were."""
    gpus = [device] if device and device.type == "cuda" else []
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(gpus):
        _seed_cpu(stable_hash(*parts))
        if gpus:
            torch.cuda.manual_seed(stable_hash(*parts))
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


@contextmanager
def seeded_rows(seeds: Iterable[int]) -> Iterator[None]:
    """Inside the block, each row of a batch has a generator of its own."""
    token = _rows.set([random.Random(seed) for seed in seeds])
    try:
        yield
    finally:
        _rows.reset(token)


def row_generators(rows: int) -> Sequence[random.Random] | None:
    """Those of `seeded_rows`, for a batch that still has all its rows."""
    return _rows.get() if len(_rows.get()) == rows else None
