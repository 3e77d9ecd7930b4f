"""Work on many files at once. Reading, hashing and decoding all release Python's lock, so threads are enough."""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(16, _CORES)
_EACH = 8  # items that a thread takes at a time


def in_parallel(function: Callable[[A], B], items: Sequence[A]) -> Generator[B, None, None]:
    """The results in order. Few are held at any time."""
    parts = [items[start : start + _EACH] for start in range(0, len(items), _EACH)]
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, len(parts), 2 * THREADS):
            for results in pool.map(lambda part: [*map(function, part)], parts[first : first + 2 * THREADS]):
                yield from results
