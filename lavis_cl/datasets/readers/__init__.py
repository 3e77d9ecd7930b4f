"""Readers of the data sets' files, in the formats that their authors publish."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lavis_cl.errors import UserError


class SourceQuestion(NamedTuple):
    id: str
    image_id: str
    question: str
    answers: tuple[str, ...]
    kind: str  # the source's own question type, from which a benchmark derives the task


@contextmanager
def expecting(path: Path, what: str) -> Iterator[None]:
    """Turns a failed look-up in a parsed file into an error that names the file."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} is not {what}: the field {error} is missing") from None
    except (TypeError, AttributeError):
        raise UserError(f"{path} is not {what}: it has another structure") from None
