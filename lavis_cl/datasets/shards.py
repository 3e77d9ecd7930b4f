"""The webdataset shards of one task and split. A sample is an image's bytes and all of the task's questions on it."""

import hashlib
import json
import re
import sys
import tarfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from PIL import Image
from torch.utils.data import Dataset
from webdataset import TarWriter

from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError
from lavis_cl.progress import progress
from lavis_cl.storage.files import read_checksummed, replacing, write_checksummed

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True, slots=True)
class StoredImage:
    shard: Path
    offset: int
    size: int
    sha256: str

    def read(self) -> bytes:
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            data = file.read(self.size)
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise _damaged(self.shard, "an image differs from its checksum")
        return data


def write_shards(
    folder: Path, records: Sequence[Record], read_image: Callable[[str], bytes], images_per_shard: int, **manifest: Any
) -> None:
    """Writes the folder whole or not at all."""
    by_image = defaultdict(list)
    for record in records:
        by_image[record.image].append(record)
    images = sorted(by_image)
    content = hashlib.sha256()
    shards: list[str] = []
    with replacing(folder) as temporary, progress(total=len(images), desc=f"shards {folder.name}") as bar:
        temporary.mkdir()
        for start in range(0, len(images), images_per_shard):
            shards.append(f"{len(shards):06d}.tar")
            with (temporary / shards[-1]).open("wb") as file, TarWriter(file, encoder=False, mtime=1) as writer:
                for index, image in enumerate(images[start : start + images_per_shard], start):
                    data = read_image(image)
                    description = _describe(image, data, by_image[image])
                    content.update(description)
                    extension = PurePath(image).suffix.lower()
                    extension = extension[1:] if extension in Image.registered_extensions() else "img"
                    writer.write({"__key__": f"{index:09d}", extension: data, "json": description})
                    bar.update()
        counts = {"questions": len(records), "images": len(images), "content_sha256": content.hexdigest()}
        write_checksummed(
            temporary / MANIFEST, {"format_version": FORMAT_VERSION, **manifest, **counts, "shards": shards}
        )


def _describe(image: str, data: bytes, records: Sequence[Record]) -> bytes:
    questions = [{key: getattr(r, key) for key in ("id", "question", "answers", "combines", "group")} for r in records]
    for question, record in zip(questions, records, strict=True):
        if record.category is not None:
            question["category"] = record.category
    return json.dumps({"image": image, "sha256": hashlib.sha256(data).hexdigest(), "questions": questions}).encode()


def _record(stored: dict[str, Any], image: str, task: str) -> Record:
    answers = tuple(map(sys.intern, stored["answers"]))
    tags = {"combines": tuple(stored["combines"]), "group": stored["group"], "category": stored.get("category")}
    return Record(stored["id"], image, stored["question"], answers, task, **tags)


def _damaged(path: Path, cause: object) -> UserError:
    folder = path.parent if path.suffix == ".tar" else path
    return UserError(f"{path} is damaged ({cause}); delete {folder} and run again to rebuild it")


class ShardSet(Dataset[Record]):
    """The records of a shard folder, and their images by random access.

    Streaming would tie the order and number of steps to the shards, ranks and workers. An index of offsets into the
    tars, built on first use, leaves all of that to the sampler.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.manifest = read_checksummed(folder / MANIFEST, FORMAT_VERSION)
        except UserError as error:
            raise UserError(f"{error}; delete {folder} and run again to rebuild it") from None
        if not all(re.fullmatch(r"\d+\.tar", name) for name in self.manifest["shards"]):
            raise _damaged(folder, "its manifest names a file that is not one of its tars")

    def __len__(self) -> int:
        return self.manifest["questions"]

    def __getitem__(self, index: int) -> Record:
        return self.records[index]

    @property
    def records(self) -> list[Record]:
        return self._index[0]

    @property
    def images(self) -> dict[str, StoredImage]:
        return self._index[1]

    def release(self) -> None:
        """Frees the index, which is built again if it is needed."""
        self.__dict__.pop("_index", None)

    @cached_property
    def _index(self) -> tuple[list[Record], dict[str, StoredImage]]:
        records, images = [], {}
        content = hashlib.sha256()
        for shard in (self.folder / name for name in self.manifest["shards"]):
            try:
                with tarfile.open(shard, "r:") as tar, shard.open("rb") as file:
                    pictures = {PurePath(m.name).stem: m for m in tar if not m.name.endswith(".json")}
                    for member in (m for m in tar if m.name.endswith(".json")):
                        file.seek(member.offset_data)
                        description = file.read(member.size)
                        content.update(description)
                        sample, picture = json.loads(description), pictures[PurePath(member.name).stem]
                        image = sample["image"]
                        images[image] = StoredImage(shard, picture.offset_data, picture.size, sample["sha256"])
                        records += [_record(q, image, self.manifest["task"]) for q in sample["questions"]]
            except (OSError, tarfile.TarError, ValueError, KeyError) as error:
                raise _damaged(shard, error) from None
        if content.hexdigest() != self.manifest["content_sha256"]:
            raise _damaged(self.folder, "its questions differ from the manifest's checksum")
        return records, images
