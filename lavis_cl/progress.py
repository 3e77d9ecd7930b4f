"""Progress bars with the time left."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from lavis_cl.ranks import is_first_process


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
