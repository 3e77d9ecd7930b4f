"""The libraries that only some users need."""

from collections.abc import Iterator
from contextlib import contextmanager

from lavis_cl.errors import UserError


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Around an import. `extra` is the name in setup.py that brings the library."""
    try:
        yield
    except ImportError as error:
        raise UserError(f"{purpose} needs the '{extra}' extra: pip install '.[{extra}]' ({error})") from None
