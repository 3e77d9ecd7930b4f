"""The `lavis-cl` command. Nothing heavy is loaded until a command runs."""

import gc
import importlib
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lavis_cl.commands import say
from lavis_cl.commands.arguments import make_parser
from lavis_cl.errors import Stopped, UserError
from lavis_cl.ranks import get_rank, is_first_process


@contextmanager
def _starting(owns_process: bool) -> Iterator[None]:
    """Libraries take seconds to import. A KeyboardInterrupt within one may be swallowed, or become another error.

    Nothing has been written yet, so Ctrl-C ends the process on the spot. Within another program, it waits.
    """
    received = []

    def end(number: int, frame: object) -> None:
        received.append(number)
        if owns_process:
            say("Interrupted.")
            os._exit(128 + number)

    is_ours = threading.current_thread() is threading.main_thread()
    is_ours &= signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, end)
    if owns_process:
        gc.disable()  # imports make a million objects that last, and searching those for garbage takes seconds
    try:
        yield
    finally:
        if owns_process:
            gc.freeze()
            gc.enable()
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if received:
        raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("lavis_cl").setLevel(logging.INFO if is_first_process() else logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module="huggingface_hub|transformers")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or it warns whenever a loader starts its workers
    try:
        args = make_parser().parse_args(argv)
        with _starting(owns_process=argv is None):
            from lavis_cl.commands.early_checks import check_paths

            check_paths(args)
            command = importlib.import_module(f"lavis_cl.commands.{args.command.replace('-', '_')}")
            if hasattr(args, "options"):  # it builds a model
                importlib.import_module("lavis_cl.models.registry").architectures()
        return command.run(args) or 0
    except (UserError, OSError) as error:
        rank = [] if is_first_process() else [f"rank {get_rank()}:"]
        print("error:", *rank, *(line.strip() for line in str(error).splitlines()), file=sys.stderr)
        return 1
    except Stopped as stop:
        say(f"{stop}; the same command carries on.")
        return 128 + stop.signal
    except KeyboardInterrupt:
        say("Interrupted.")
        return 128 + signal.SIGINT
