"""Finds held-out questions that are also trained on, about the same photo under whatever name."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from os.path import abspath
from pathlib import Path

from lavis_cl.datasets.images import ImageFolder
from lavis_cl.datasets.limits import MAX_IMAGE_BYTES
from lavis_cl.datasets.records import Record

_Suspects = tuple[list[str], list[str]]  # the paths of trained and of held-out images that are alike so far


def count_leaks(
    trained: Sequence[Record], held_out: Sequence[Record], images: ImageFolder, watch: Callable[[Path], object]
) -> int:
    """Compares the questions, then the files' sizes, then a small piece, so that few files are read whole.

    `watch` is told of each file that is compared.
    """
    by_question: dict[str, _Suspects] = {record.question.casefold(): ([], []) for record in held_out}
    for side, records in enumerate((trained, held_out)):
        for record in records:
            if suspects := by_question.get(record.question.casefold()):
                suspects[side].append(abspath(images.path(record.image)))
    groups = [group for group in by_question.values() if group[0]]
    for path in {path for first, second in groups if len({*first, *second}) > 1 for path in (*first, *second)}:
        watch(Path(path))
    for measure in (_size, _middle, _digest):
        mark = cache(_or_path(measure))
        groups = [part for group in groups for part in _split(group, mark)]
    return sum(len(held) for _, held in groups)


def _split(group: _Suspects, mark: Callable[[str], Hashable]) -> list[_Suspects]:
    if len({*group[0], *group[1]}) == 1:
        return [group]
    parts: dict[Hashable, _Suspects] = defaultdict(lambda: ([], []))
    for side, paths in enumerate(group):
        for path in paths:
            parts[mark(path)][side].append(path)
    return [part for part in parts.values() if all(part)]


def _or_path(measure: Callable[[Path], Hashable]) -> Callable[[str], Hashable]:
    """Counting needs no images, so one that cannot be read equals only itself. Building the shards reports it."""

    def mark(path: str) -> Hashable:
        try:
            return measure(Path(path)) if Path(path).is_file() and _size(Path(path)) <= MAX_IMAGE_BYTES else path
        except OSError:
            return path

    return mark


def _size(path: Path) -> int:
    return path.stat().st_size


def _middle(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(_size(path) // 2)
        return hashlib.sha256(file.read(4096)).digest()


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
