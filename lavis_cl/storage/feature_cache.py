"""Image features on disk, so that the frozen image encoder sees each image once, across tasks, epochs and runs."""

import hashlib
import json
import logging
import shutil
import zlib
from pathlib import Path

from safetensors.torch import load
from torch import Tensor

from lavis_cl.ranks import from_first_rank, get_world_size
from lavis_cl.storage.files import replacing
from lavis_cl.storage.tensors import tensor_bytes

FORMAT_VERSION = 2  # it also stands for how a file becomes pixels
SPARE_BYTES = 5 * 10**9  # left free on the disk, for checkpoints
logger = logging.getLogger(__name__)


class FeatureCache:
    """Entries are named by the image's hash, in a folder named by `origin`: all else that the features depend on."""

    def __init__(self, root: Path, origin: dict[str, object], budget_gb: float) -> None:
        described = json.dumps([FORMAT_VERSION, origin], sort_keys=True, default=str)
        self.folder = root / hashlib.sha256(described.encode()).hexdigest()[:16]
        used = from_first_rank(lambda: sum(path.stat().st_size for path in self.folder.glob("*/*.features")))
        self._room = (budget_gb * 10**9 - used) / get_world_size()
        self._full = False

    def get(self, image_sha256: str) -> Tensor | dict[str, Tensor] | None:
        path = self._path(image_sha256)
        try:
            entry = path.read_bytes()
        except FileNotFoundError:
            return None
        if entry[-4:] != _checksum(image_sha256, data := entry[:-4]):
            logger.warning("%s is damaged; its image is encoded again.", path)
            return None
        tensors = load(data)
        return tensors.get("features", tensors)

    def put(self, image_sha256: str, features: Tensor | dict[str, Tensor]) -> None:
        if self._full:
            return
        entry = entry_bytes(image_sha256, features)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if len(entry) > min(self._room, shutil.disk_usage(self.folder).free - SPARE_BYTES):
                raise OSError("no more room")
            with replacing(self._path(image_sha256), durable=False) as temporary:
                temporary.write_bytes(entry)
            self._room -= len(entry)
        except OSError as error:
            self._full = True
            logger.warning("%s: %s. Images not yet in it are encoded each time they are used.", self.folder, error)

    def _path(self, image_sha256: str) -> Path:
        return self.folder / image_sha256[:2] / f"{image_sha256}.features"


def entry_bytes(image_sha256: str, features: Tensor | dict[str, Tensor]) -> bytes:
    data = tensor_bytes(features if isinstance(features, dict) else {"features": features})
    return data + _checksum(image_sha256, data)


def _checksum(image_sha256: str, data: bytes) -> bytes:
    """It covers the name too, so that one image's entry cannot pass for another's."""
    return zlib.crc32(data, zlib.crc32(image_sha256.encode())).to_bytes(4, "big")
