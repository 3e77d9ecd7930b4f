"""What passes over the data have computed so far, so that a restarted run need not do fusion or scoring again."""

import hashlib
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from lavis.common.dist_utils import is_main_process

from lavis_cl.backbones.base import Generation
from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError
from lavis_cl.files import read_sealed, write_sealed
from lavis_cl.metrics.predictions import Prediction
from lavis_cl.runners.devices import gather

FORMAT_VERSION = 1
_CLASSES = {"Generation": Generation, "Prediction": Prediction}


def _encode(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": _encode(list(value))}
    if type(value) in _CLASSES.values():
        return {type(value).__name__: [_encode(getattr(value, field.name)) for field in fields(value)]}
    raise ValueError(type(value))


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        ((kind, items),) = value.items()
        return tuple(_decode(items)) if kind == "tuple" else _CLASSES[kind](*_decode(items))
    return [_decode(item) for item in value] if isinstance(value, list) else value


class Journal:
    """Holds the passes of one phase of a run, which must come in the same order when the phase is repeated."""

    def __init__(self, folder: Path, run_id: str | None = None) -> None:
        self._folder, self._run_id = folder, run_id
        self._passes = 0
        self._name = ""

    def begin_pass(self, label: str, records: Sequence[Record]) -> list[list[Any]]:
        """The stored results of its first batches. The first rank reads them for all."""
        self._passes += 1
        asked = repr([label, *((record.id, record.image, record.question) for record in records)])
        self._name = f"pass_{self._passes:03d}_{hashlib.sha256(asked.encode()).hexdigest()[:12]}"
        batches: list[list[Any]] = []
        while is_main_process() and (path := self._path(len(batches))).exists():
            try:
                if (stored := read_sealed(path, FORMAT_VERSION)).get("run_id") != self._run_id:
                    raise UserError(f"{path} was written by another run")
                batches += _decode(stored["batches"])
            except UserError as error:
                raise UserError(f"{error}; delete it to have that work done again") from None
        return gather(batches)[0]

    def add(self, first_batch: int, batches: list[list[Any]]) -> None:
        if is_main_process():
            try:
                content = {"format_version": FORMAT_VERSION, "run_id": self._run_id, "batches": _encode(batches)}
                write_sealed(self._path(first_batch), content)
            except ValueError:  # not plain data, such as tensors: it will be computed again
                return

    def _path(self, first_batch: int) -> Path:
        return self._folder / f"{self._name}_{first_batch:07d}.json"
