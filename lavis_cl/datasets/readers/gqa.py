"""GQA's question files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lavis_cl.datasets.readers import SourceQuestion, expecting
from lavis_cl.errors import UserError
from lavis_cl.files import read_json

_UNUSED = ("semantic", "semanticStr", "entailed", "equivalent", "annotations", "groups", "fullAnswer")


def _without_programs(entry: dict[str, Any]) -> dict[str, Any]:
    """Drops the reasoning programs while parsing: they are most of the file."""
    return {key: value for key, value in entry.items() if key not in _UNUSED} if "imageId" in entry else entry


def read_gqa(path: Path) -> Iterator[SourceQuestion]:
    """The balanced questions, which are the ones that GQA scores. Ids stay text, as some start with zeros."""
    with expecting(path, "a GQA question file with answers"):
        for id, entry in read_json(path, object_hook=_without_programs).items():
            if not (isinstance(entry["question"], str) and isinstance(entry["answer"], str)):
                raise UserError(f"question {id} of {path} needs text in 'question' and 'answer'")
            if entry["isBalanced"]:
                kind = entry["types"]["detailed"]
                yield SourceQuestion(id, str(entry["imageId"]), entry["question"], (entry["answer"],), kind)
