"""The webdataset shards of one task and split. A sample is an image's bytes and all of the task's questions on it.

The plain tar files lie in `<cache_dir>/shards/<benchmark>/<split>-<task>-<hash>/`. Beside the image's original bytes,
a sample has this JSON:

    {"image": "a.jpg", "sha256": "...",
     "questions": [{"id": "7", "question": "Why?", "answers": ["rain"], "combines": [], "group": null}]}

A question may also have `category`, `system`, `history`, `follow_ups` and `instruction`. In place of an image there
may be no bytes, or one of these:

- The line `lavis-cl regions 1`, and a safetensors file with `features`, `boxes` and `size`.
- The line `lavis-cl images 1`, a line with several images' sizes, and their files. The JSON then lists their
  checksums in `members`.

`manifest.json` has the tar files, the counts and the checksum that names the folder. `index.json` has the samples'
positions.
"""

import hashlib
import json
import math
import re
import sys
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from mmap import ACCESS_READ, MADV_RANDOM, mmap
from pathlib import Path, PurePath
from typing import Any

from PIL import Image
from torch.utils.data import Dataset
from webdataset import TarWriter

from lavis_cl.datasets.image_groups import MARK, checksums_in, sha256_of
from lavis_cl.datasets.images import refusing_truncated
from lavis_cl.datasets.records import ImageFile, Record, Sample
from lavis_cl.datasets.threads import in_parallel
from lavis_cl.errors import UserError
from lavis_cl.progress import progress
from lavis_cl.storage.files import read_checksummed, replacing, write_checksummed

FORMAT_VERSION = 1
FOLDER_DIGITS = 32  # of a checksum, which tell the folder
MANIFEST, INDEX = "manifest.json", "index.json"


@dataclass(frozen=True, slots=True)
class StoredImage:
    shard: Path
    offset: int
    size: int
    sha256: str
    members: tuple[str, ...] = ()  # the checksums of a group's images

    def read(self) -> bytes:
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            data = file.read(self.size)
        if sha256_of(data) != self.sha256:
            raise _damaged(self.shard, "an image differs from its checksum")
        return data


def describe(samples: Sequence[Sample]) -> dict[bytes, ImageFile]:
    """The images in the order of their checksums, by the JSON that stands beside each."""
    by_image = defaultdict(list)
    for sample in samples:
        by_image[sample.image.sha256, sample.record.image].append(sample)
    return {_description(own): own[0].image for _, own in sorted(by_image.items())}


def _description(samples: Sequence[Sample]) -> bytes:
    questions = [
        {key: getattr(r, key) for key in ("id", "question", "answers", "combines", "group")}
        | ({} if r.category is None else {"category": r.category})
        | r.optional_fields()
        for r in (sample.record for sample in samples)
    ]
    first = samples[0]
    description: dict[str, Any] = {"image": first.record.image, "sha256": first.image.sha256, "questions": questions}
    if len(checksums_in(first.image)) > 1:
        description["members"] = checksums_in(first.image)
    return json.dumps(description).encode()


def content_sha256(descriptions: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(descriptions)).hexdigest()


def write_shards(folder: Path, described: Mapping[bytes, ImageFile], images_per_shard: int, **manifest: Any) -> None:
    """Writes the folder whole or not at all."""

    def read(description: bytes) -> tuple[str, bytes]:
        name, data = json.loads(description)["image"], described[description].read()
        if sha256_of(data) != described[description].sha256:
            raise UserError(f"the image {name} changed while the shards were being built; run again")
        extension = PurePath(name).suffix.lower()
        is_known = extension in Image.registered_extensions() and not data.startswith(MARK)
        return extension[1:] if is_known else "img", data

    images, index = list(described), []
    shards = [f"{number:06d}.tar" for number in range(math.ceil(len(images) / images_per_shard))]
    with (
        replacing(folder) as temporary,
        refusing_truncated(),
        closing(in_parallel(read, images)) as files,
        progress(total=len(images), desc=f"shards {folder.name}") as bar,
    ):
        temporary.mkdir()
        for shard, start in zip(shards, range(0, len(images), images_per_shard), strict=True):
            with (temporary / shard).open("wb") as file, TarWriter(file, encoder=False, mtime=1) as writer:
                for number, description in enumerate(images[start : start + images_per_shard], start):
                    extension, data = next(files)
                    writer.write({"__key__": f"{number:09d}", extension: data, "json": description})
                    bar.update()
            index.append(_places(temporary / shard))
        write_checksummed(temporary / INDEX, {"format_version": FORMAT_VERSION, "places": index})
        counts = {"images": len(images), "content_sha256": content_sha256(described)}
        write_checksummed(
            temporary / MANIFEST, {"format_version": FORMAT_VERSION, **manifest, **counts, "shards": shards}
        )


def _places(shard: Path) -> str:
    """For each sample, the offset and size of its image and of its JSON."""
    with tarfile.open(shard, "r:") as tar:
        pictures = {m.name.partition(".")[0]: m for m in tar if not m.name.endswith(".json")}
        pairs = [(pictures[m.name.partition(".")[0]], m) for m in tar if m.name.endswith(".json")]
    return " ".join(f"{member.offset_data} {member.size}" for pair in pairs for member in pair)


def _record(stored: dict[str, Any], image: str, task: str) -> Record:
    return Record.from_stored(**stored | {"answers": tuple(map(sys.intern, stored["answers"]))}, image=image, task=task)


def _damaged(path: Path, cause: object) -> UserError:
    folder = path.parent if path.suffix == ".tar" else path
    return UserError(f"{path} is damaged ({cause}); delete {folder} and run again to rebuild it")


class ShardSet(Dataset[Record]):
    """The records of a shard folder, and their images by random access.

    Streaming would tie the order and number of steps to the shards, ranks and workers. An index of offsets into the
    tars leaves all of that to the sampler.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = self._read(MANIFEST)
        self.content_sha256: str = self.manifest["content_sha256"]
        self._left_out: frozenset[str] = frozenset()
        if not all(re.fullmatch(r"\d+\.tar", name) for name in self.manifest["shards"]):
            raise _damaged(folder, "its manifest names a file that is not one of its tars")

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return read_checksummed(self.folder / name, FORMAT_VERSION)
        except UserError as error:
            raise UserError(f"{error}; delete {self.folder} and run again to rebuild it") from None

    def __len__(self) -> int:
        return self.manifest["questions"] - len(self._left_out)

    def __getitem__(self, index: int) -> Record:
        return self.records[index]

    @property
    def records(self) -> list[Record]:
        return self._index[0]

    @property
    def images(self) -> dict[str, StoredImage]:
        return self._index[1]

    def without(self, ids: frozenset[str]) -> "ShardSet":
        """A view that lacks these records, with a count and a checksum of its own. That begins as the folder's does."""
        view, checksum = copy(self), content_sha256([json.dumps([self.content_sha256, *sorted(ids)]).encode()])
        view._left_out, view.content_sha256 = (
            self._left_out | ids,
            self.content_sha256[:FOLDER_DIGITS] + checksum[FOLDER_DIGITS:],
        )
        view.release()
        return view

    def release(self) -> None:
        """Frees the index, which is built again if it is needed."""
        self.__dict__.pop("_index", None)

    @cached_property
    def _index(self) -> tuple[list[Record], dict[str, StoredImage]]:
        records, images = [], {}
        content = hashlib.sha256()
        index = self._read(INDEX)["places"] if (self.folder / INDEX).exists() else None  # older shards have none
        for number, shard in enumerate(self.folder / name for name in self.manifest["shards"]):
            try:
                places = map(int, (index[number] if index else _places(shard)).split())
                with shard.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as tar:
                    tar.madvise(MADV_RANDOM)  # or reading ahead would bring in the images too
                    for offset, size, start, length in zip(places, places, places, places, strict=True):
                        content.update(description := tar[start : start + length])
                        sample = json.loads(description)
                        members = tuple(sample.get("members", ()))
                        images[sample["image"]] = StoredImage(shard, offset, size, sample["sha256"], members)
                        records += [_record(q, sample["image"], self.manifest["task"]) for q in sample["questions"]]
            except (OSError, tarfile.TarError, ValueError, KeyError) as error:
                raise _damaged(shard, error) from None
        if content.hexdigest() != self.manifest["content_sha256"]:
            raise _damaged(self.folder, "its questions differ from the manifest's checksum")
        return [record for record in records if record.id not in self._left_out], images
