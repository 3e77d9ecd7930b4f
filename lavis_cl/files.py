"""Writes that are whole or absent, and the checks of version and checksum on what is read back."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from lavis_cl.errors import UserError

_SEAL = "sha256"


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary name for a file or folder, which becomes `path` only if the block succeeds.

    If `durable`, the content reaches the disk before the name does, so that a machine that dies leaves no empty file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = _temporary_name(path)
    try:
        yield temporary
        for written in filter(Path.is_file, [temporary, *temporary.rglob("*")] if durable else []):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # as from a full disk
            error.filename = str(path)
        raise
    finally:
        _delete(temporary)


def remove(path: Path) -> None:
    """Deletes a file or folder, and never leaves part of it under its name."""
    _delete(path.rename(_temporary_name(path)))


def remove_leftovers(folder: Path) -> None:
    """Deletes the temporary files of killed processes. Nothing else may be writing to `folder`."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 32}.tmp"):
        _delete(path)


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """In safetensors' format, which refuses tensors that share memory, as an LSTM's do on a GPU."""
    return save({key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()})


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")


def read_json(path: Path, **options: Any) -> Any:
    try:
        return json.loads(path.read_bytes(), **options)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON file of ours, unless a later release wrote it."""
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UserError(f"{path} was not written by lavis-cl: it has no format_version")
    if content["format_version"] > newest:
        raise UserError(f"{path} has format version {content['format_version']}; upgrade lavis-cl to read it")
    return content


def require_checksum(path: Path, found: str, recorded: str | None) -> None:
    if found != recorded:
        raise UserError(f"{path} is damaged or was edited: it differs from its checksum")


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def write_sealed(path: Path, content: dict[str, Any]) -> None:
    """With a checksum of the content."""
    write_json(path, content | {_SEAL: _checksum(content)})


def read_sealed(path: Path, newest: int) -> dict[str, Any]:
    content = read_versioned(path, newest)
    recorded = content.pop(_SEAL, None)
    require_checksum(path, _checksum(content), recorded)
    return content
