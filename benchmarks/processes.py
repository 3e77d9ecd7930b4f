"""Runs each side of a speed benchmark in a process of its own, so that each has its own peak memory."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def apart(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _fork_workers) as pool:
        return pool.submit(function, *arguments).result()


def _fork_workers() -> None:
    multiprocessing.set_start_method("fork", force=True)  # as in a run; spawned ones would import everything anew
