"""A journal: the finished batches of fusion or scoring, so that a restarted run does not repeat them.

Each `pass_*.json` in `progress/` has the outputs of some finished `batches`, and how many `records` are done.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from lavis_cl.errors import UserError
from lavis_cl.ranks import gather, is_first_process
from lavis_cl.storage.files import read_checksummed, write_checksummed

FORMAT_VERSION = 1


class Journal:
    """Holds the passes of one phase of a run, which must come in the same order when the phase is repeated."""

    def __init__(self, folder: Path, run_id: str | None = None, kinds: Iterable[type] = ()) -> None:
        """It stores JSON values, tuples, and the dataclasses `kinds`."""
        self._kinds = {kind.__name__: kind for kind in kinds}
        self._folder, self._run_id = folder, run_id
        self._passes = 0
        self._name = ""

    def begin_pass(self, label: str, questions: Sequence[tuple[str, ...]]) -> tuple[list[list[Any]], int]:
        """The stored results of its first batches, and how many records those had. The first rank reads for all."""
        self._passes += 1
        described = repr([label, *questions])
        self._name = f"pass_{self._passes:03d}_{hashlib.sha256(described.encode()).hexdigest()[:12]}"
        batches: list[list[Any]] = []
        records = 0
        while is_first_process() and self._path(len(batches)).exists():
            stored = self._read(self._path(len(batches)))
            if "records" not in stored:  # release 0.1 did not say how far its entries reach, so that work is done again
                break
            batches += self._decode(stored["batches"])
            records = stored["records"]
        return gather((batches, records))[0]

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            stored = read_checksummed(path, FORMAT_VERSION)
            if stored.get("run_id") != self._run_id:
                raise UserError(f"{path} was written by another run")
        except UserError as error:
            raise UserError(f"{error}; delete it to have that work done again") from None
        return stored

    def add(self, first_batch: int, batches: list[list[Any]], records: int) -> None:
        """With these batches, so many of the pass's records are done."""
        if is_first_process():
            try:
                content = {"format_version": FORMAT_VERSION, "run_id": self._run_id, "records": records}
                write_checksummed(self._path(first_batch), content | {"batches": self._encode(batches)})
            except ValueError:  # not plain data, such as tensors: it will be computed again
                return

    def _path(self, first_batch: int) -> Path:
        return self._folder / f"{self._name}_{first_batch:07d}.json"

    def _encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return [self._encode(item) for item in value]
        if type(value) is tuple:
            return {"tuple": self._encode(list(value))}
        if type(value) in self._kinds.values():
            return {type(value).__name__: [self._encode(getattr(value, field.name)) for field in fields(value)]}
        raise ValueError(type(value))

    def _decode(self, value: Any) -> Any:
        if isinstance(value, dict):
            ((kind, items),) = value.items()
            return tuple(self._decode(items)) if kind == "tuple" else self._kinds[kind](*self._decode(items))
        return [self._decode(item) for item in value] if isinstance(value, list) else value
