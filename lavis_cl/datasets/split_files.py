"""Which of the files in a user's folder hold which split, going by their names."""

import re
from collections.abc import Sequence
from pathlib import Path

from lavis_cl.datasets.readers.rows import SUFFIXES
from lavis_cl.errors import UserError

USUAL_NAMES = {
    "train": ("train",),
    "val": ("val", "valid", "validation", "validate", "dev"),  # the first that is there serves
    "test": ("test",),
}
_WORDS = {*(name for names in USUAL_NAMES.values() for name in names), "training", "testing", "trainval", "eval"}
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".parquet", ".ndjson", ".txt")


def files_named(root: Path, names: Sequence[str]) -> list[Path]:
    """Of any type, in the order of `names`."""
    files = sorted(root.iterdir())
    return [path for name in names for path in files if path.stem.casefold() == name and path.is_file()]


def split_file(root: Path, names: Sequence[str], suffixes: Sequence[str]) -> Path | None:
    readable = [path for path in files_named(root, names) if path.suffix.lower() in suffixes]
    found = [path for path in readable if path.stem.casefold() == readable[0].stem.casefold()]
    if len(found) > 1:
        raise UserError(f"{root} holds {' and '.join(path.name for path in found)}; keep one of them")
    return found[0] if found else None


def look_alikes(root: Path) -> list[Path]:
    """Tables whose names mention a split, such as `val.xlsx` and `train_part2.csv`."""
    tables = (path for path in sorted(root.iterdir()) if path.suffix.lower() in (*SUFFIXES, *_OTHER_TABLES))
    return [
        path
        for path in tables
        if _WORDS & set(re.findall("[a-z]+", path.stem.casefold())) and not path.name.startswith((".", "~$"))
    ]
