"""Starts ranks as the launcher does, but forked from a process that has imported the libraries, which saves seconds."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import torch

from lavis_cl.cli import main
from lavis_cl.stack import HAS_LAVIS

TIMEOUT_SECONDS = 600
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["lavis_cl.commands.train", f"lavis_cl.backbones.{'lavis' if HAS_LAVIS else 'transformers'}"]
)


def _rank(environment: dict[str, str], arguments: Sequence[str], log: Path, prepare: Callable[[], None] | None) -> None:
    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for the loader's workers, as in a run
    torch.set_num_threads(1)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if prepare:
        prepare()
    sys.exit(main(arguments))


def launch(
    ranks: int, arguments: Sequence[str], log: Path, prepare: Callable[[], None] | None = None
) -> list[int | None]:
    """Runs `lavis-cl ARGUMENTS` on each rank, after `prepare`, and returns their exit codes.

    Once a rank is killed, so are the others, with no chance to save.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    processes = [
        _CONTEXT.Process(target=_rank, args=(group | {"RANK": str(rank)}, arguments, log, prepare))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    try:
        while running := [process.sentinel for process in processes if process.is_alive()]:
            if any((process.exitcode or 0) < 0 for process in processes):
                break
            if not wait(running, TIMEOUT_SECONDS):
                raise TimeoutError(f"the ranks hung; see {log}")
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                process.kill()
            process.join()
    return [process.exitcode for process in processes]
