"""Image features on disk, so that the frozen image encoder sees each image once, across tasks, epochs and runs.

An entry is reused only for the same image content, weights, image transform, precision, stack and kind of device. Each
run also encodes one fixed picture, and compares it with what the cache holds for it. If you edit a backbone in a way
that affects only some kinds of image, delete the cache yourself.

Augmented images are not cached. Nothing is if the image encoder has adapters, with VL-T5, or if the model runs through
its own `forward`. The cache stops growing at `run.feature_cache_gb` for each combination of weights, transform,
precision, stack and device, or when 5 GB of the disk are left. Runs that fill it at the same time do not count each
other's entries.
"""

import hashlib
import json
import logging
import shutil
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from lavis_cl.ranks import from_first_rank, get_world_size
from lavis_cl.storage.files import replacing
from lavis_cl.storage.state import tensor_bytes

FORMAT_VERSION = 2  # it also stands for how a file becomes pixels
SPARE_BYTES = 5 * 10**9  # left free on the disk, for checkpoints
PROBE_FILE = "probe.safetensors"
# Of the distance between two encodings of the probe, to their size. Other kernels move features in bf16 by about 2%.
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 0.04}
logger = logging.getLogger(__name__)


class FeatureCache:
    """Entries are named by the image's hash, in a folder named by `origin`: the weights and settings that they follow
    from. The code is known by what it does. A folder holds the features of a fixed image, and serves only code that
    gives the same `probe` within rounding, so an upgrade keeps the cache unless it changes the features."""

    def __init__(self, root: Path, origin: dict[str, object], probe: dict[str, Tensor], budget_gb: float) -> None:
        described = json.dumps([FORMAT_VERSION, origin], sort_keys=True, default=str)
        name = hashlib.sha256(described.encode()).hexdigest()[:16]
        self.folder = from_first_rank(lambda: _folder_for(root, name, probe))
        used = from_first_rank(lambda: sum(path.stat().st_size for path in self.folder.glob("*/*.features")))
        self._room = (budget_gb * 10**9 - used) / get_world_size()
        self._full = not (self.folder / PROBE_FILE).exists()

    def get(self, image_sha256: str) -> Tensor | dict[str, Tensor] | None:
        path = self._path(image_sha256)
        try:
            entry = path.read_bytes()
        except FileNotFoundError:
            return None
        data, checksum = entry[:-4], entry[-4:]
        if checksum != _checksum(image_sha256, data):
            logger.warning("%s is damaged; its image is encoded again.", path)
            return None
        tensors = load(data)
        return tensors.get("features", tensors)

    def put(self, image_sha256: str, features: Tensor | dict[str, Tensor]) -> None:
        if self._full:
            return
        entry = entry_bytes(image_sha256, features)
        try:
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


def _folder_for(root: Path, name: str, probe: dict[str, Tensor]) -> Path:
    """The first one that has this probe, or else a new one."""
    number = 0
    while (folder := root / f"{name}_{number}").exists():
        if _is_same(probe, folder / PROBE_FILE):
            return folder
        number += 1
    try:
        # A folder appears with its probe, so that two runs of different code cannot both take it for theirs.
        with replacing(folder) as temporary:
            temporary.mkdir()
            (temporary / PROBE_FILE).write_bytes(tensor_bytes(probe))
    except OSError as error:
        if folder.exists():
            return _folder_for(root, name, probe)
        logger.warning("%s: %s. Images are encoded each time they are used.", root, error)
    return folder


def _is_same(probe: dict[str, Tensor], file: Path) -> bool:
    try:
        stored = load(file.read_bytes())
    except (OSError, SafetensorError):
        return False
    return stored.keys() == probe.keys() and all(_is_close(stored[key], probe[key]) for key in probe)


def _is_close(stored: Tensor, found: Tensor) -> bool:
    if (stored.shape, stored.dtype) != (found.shape, found.dtype):
        return False
    distance = (stored.double() - found.double()).norm()
    return bool(distance <= _ROUNDING.get(stored.dtype, 0) * stored.double().norm())


def entry_bytes(image_sha256: str, features: Tensor | dict[str, Tensor]) -> bytes:
    data = tensor_bytes(features if isinstance(features, dict) else {"features": features})
    return data + _checksum(image_sha256, data)


def _checksum(image_sha256: str, data: bytes) -> bytes:
    """It covers the name too, so that one image's entry cannot pass for another's."""
    return zlib.crc32(data, zlib.crc32(image_sha256.encode())).to_bytes(4, "big")
