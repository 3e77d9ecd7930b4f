"""A folder with learned tensors and their description, in safetensors and JSON. Checkpoints and snapshots are such."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from lavis_cl.errors import UserError
from lavis_cl.storage.files import (
    parse_stored,
    read_checksummed,
    remove,
    replacing,
    require_checksum,
    write_checksummed,
)

FORMAT_VERSION = 2
METADATA = "checkpoint.json"
TENSORS = "tensors.safetensors"
FILES = r"(checkpoint\.json|tensors\.safetensors)"
TRAINED = "trained/"  # before a task's number, for the hashes of its training questions
_STATE = "state/"  # before the names of the tensors in a method's `export_state`


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """In safetensors' format, which refuses tensors that share memory, as an LSTM's do on a GPU."""
    return save({key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()})


class StateMetadata(BaseModel, frozen=True):
    tasks: list[str]
    """The tasks that have been learned."""
    method_state: dict[str, Any] = {}
    """The JSON part of the method's state."""
    state_tensors: list[str] = []
    """The names of its tensors."""
    tensors_sha256: str = ""
    """The checksum of `tensors.safetensors`."""


M = TypeVar("M", bound=StateMetadata)


class SavedState(Generic[M]):
    Metadata: type[M]
    migrated: Callable[[dict[str, Any]], dict[str, Any]]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for name in (METADATA, TENSORS):
            if (folder / name).is_symlink():
                raise UserError(
                    f"{folder / name} is a link, and a checkpoint may not reach outside its folder; copy the file"
                )
        content = self.migrated(read_checksummed(folder / METADATA, FORMAT_VERSION))
        self.metadata = parse_stored(self.Metadata, content, folder / METADATA)
        self.tasks = self.metadata.tasks

    @staticmethod
    def is_in(folder: Path) -> bool:
        """Whole or not."""
        return (folder / METADATA).exists() or (folder / TENSORS).exists()

    @staticmethod
    def delete(folder: Path) -> None:
        remove(folder, FILES)

    @staticmethod
    def write(folder: Path, metadata: StateMetadata, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        in_state = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        data = tensor_bytes({**tensors, **{_STATE + key: value for key, value in in_state.items()}})
        content = {
            "format_version": FORMAT_VERSION,
            **metadata.model_dump(mode="json"),
            "method_state": {key: value for key, value in state.items() if key not in in_state},
            "state_tensors": list(in_state),
            "tensors_sha256": hashlib.sha256(data).hexdigest(),
        }
        with replacing(folder) as temporary:
            write_checksummed(temporary / METADATA, content)
            (temporary / TENSORS).write_bytes(data)

    def read_tensors(self) -> dict[str, Tensor]:
        path = self.folder / TENSORS
        try:
            data = path.read_bytes()
            require_checksum(path, hashlib.sha256(data).hexdigest(), self.metadata.tensors_sha256)
            return load(data)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {path}: {error}") from None

    def restore(self, tensors: Mapping[str, Tensor], read: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
        """Fills `tensors` in place, and returns the method's state. The file must have just these names and shapes."""
        path = self.folder / TENSORS
        stored = {key: value for key, value in (read or self.read_tensors()).items() if not key.startswith(TRAINED)}
        in_state = {_STATE + key: key for key in self.metadata.state_tensors}
        if missing := sorted({*tensors, *in_state} - stored.keys()):
            raise UserError(f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
        state = self.metadata.method_state | {key: stored.pop(name) for name, key in in_state.items()}
        for key, value in stored.items():
            if key not in tensors or tensors[key].shape != value.shape:
                raise UserError(f"{path} does not fit the configured model: {key} is unexpected or has another shape")
            tensors[key].copy_(value)
        return state
