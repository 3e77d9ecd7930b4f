"""Progress bars with the time left."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def is_first_process() -> bool:
    """Also right before the process group exists, when LAVIS's `is_main_process` is true on every rank."""
    return os.environ.get("RANK", "0") == "0"


def progress(items: Iterable[Any] | None = None, *, total: int, desc: str, initial: int = 0) -> tqdm:
    """A bar on the first rank alone. In a log file it is redrawn twice a minute."""
    pause = 0.2 if sys.stderr.isatty() else 30
    quiet = not is_first_process()
    return tqdm(
        items,
        desc,
        total,
        leave=False,
        dynamic_ncols=True,
        mininterval=pause,
        delay=pause,
        disable=quiet,
        initial=initial,
    )
