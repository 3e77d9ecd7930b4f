"""What all benchmarks share: task order, caps, the check against leaks, and the cache of shards."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock
from lavis.datasets.builders.base_dataset_builder import BaseDatasetBuilder
from omegaconf import MISSING

from lavis_cl.datasets.records import Record
from lavis_cl.datasets.shards import FORMAT_VERSION, ShardSet, write_shards
from lavis_cl.errors import UserError, unknown
from lavis_cl.seeds import stable_hash
from lavis_cl.settings import parse_settings, require, require_positive

SPLITS = ("train", "val", "test")
COMPOSITIONAL = "compositional"  # the `task` of questions that combine tasks; they are scored and never trained on


@dataclass
class BuilderSettings:
    data_type: str = "images"  # read by LAVIS's base class
    task_order: list[str] | None = None
    max_train_per_task: int | None = None
    max_test_per_task: int | None = None  # caps the validation split too
    cache_dir: str | None = None
    images_per_shard: int = 2000
    vis_processor: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive(self, "max_train_per_task", "max_test_per_task", "images_per_shard")
        if self.task_order is not None:
            require(len(self.task_order) > 0, "task_order must name at least one task")
            require(len(set(self.task_order)) == len(self.task_order), "task_order names a task twice")


@dataclass
class Benchmark:
    name: str
    tasks: list[str]  # in training order
    scorer: str
    note: str  # what a reader of the numbers must know
    splits: dict[str, dict[str, ShardSet]]  # split -> task -> shards
    cache_dir: Path


class ContinualBuilder(BaseDatasetBuilder, ABC):
    """A subclass names its tasks, yields its records and finds its images."""

    NAME: ClassVar[str]
    TASKS: ClassVar[tuple[str, ...]]
    SCORER: ClassVar[str]
    NOTE: ClassVar[str]
    Settings: ClassVar[type[BuilderSettings]]

    def __init__(self, cfg: Any = None) -> None:
        super().__init__(cfg)
        self.settings: Any = parse_settings(self.Settings, self.config, f"datasets.{self.NAME}")
        self.tasks: list[str] = self.settings.task_order or list(self.TASKS)
        for task in self.tasks:
            if task not in self.TASKS:
                raise unknown(f"{self.NAME} task", task, self.TASKS)
        default_cache = os.environ.get("LAVIS_CL_CACHE", "~/.cache/lavis_cl")
        self.cache_dir = Path(self.settings.cache_dir or default_cache).expanduser()

    @classmethod
    def default_config_path(cls, type: str = "default") -> str:
        return str(Path(__file__).parents[1] / "configs/datasets" / f"{cls.NAME}.yaml")

    @abstractmethod
    def read_records(self) -> Iterable[tuple[str, Record]]:
        """(split, record) for every question that belongs to a task."""

    @abstractmethod
    def read_image(self, name: str) -> bytes:
        """The image file's bytes."""

    @abstractmethod
    def image_stamp(self, name: str) -> str:
        """Something cheap that changes when the image does. Raises `UserError` if there is no such image."""

    def build_datasets(self, splits: Sequence[str] = SPLITS, allow_empty: bool = False) -> Benchmark:
        """Builds the shards that the cache lacks. Every rank may call this: a lock makes one of them write."""
        selected = {key: records for key, records in self.select_records().items() if key[0] in splits}
        for split in splits:
            for task in self.tasks:
                if (split, task) not in selected and not allow_empty:
                    key = f"datasets.{self.NAME}.task_order"
                    raise UserError(f"task '{task}' has no {split} questions; check the files or leave it out of {key}")
        # All images are looked for before the first shard is written.
        hashes = {key: self._hash_inputs(records) for key, records in selected.items()}
        built: dict[str, dict[str, ShardSet]] = {split: {} for split in splits}
        for (split, task), records in selected.items():
            built[split][task] = self._shards(split, task, records, hashes[split, task])
        return Benchmark(self.NAME, self.tasks, self.SCORER, self.NOTE, built, self.cache_dir)

    def select_records(self) -> dict[tuple[str, str], list[Record]]:
        """The capped records of each (split, task) that has any."""
        groups = defaultdict(list)
        for split, record in self.read_records():
            if set(record.combines or [record.task]) <= set(self.tasks):
                groups[split, record.task].append(record)
        ids = Counter(record.id for records in groups.values() for record in records)
        if repeated := next((id for id, count in ids.items() if count > 1), None):
            places = [split for (split, _), records in groups.items() for record in records if record.id == repeated]
            raise UserError(f"question {repeated} occurs more than once in {self.NAME}: in {' and '.join(places)}")
        for (split, _), records in groups.items():
            cap = self.settings.max_train_per_task if split == "train" else self.settings.max_test_per_task
            records.sort(key=lambda record: stable_hash("cap", record.id))
            del records[cap or len(records) :]
        return dict(groups)

    def _hash_inputs(self, records: Sequence[Record]) -> str:
        digest = hashlib.sha256(f"{FORMAT_VERSION} {self.settings.images_per_shard}".encode())
        for r in records:
            digest.update(json.dumps([r.id, r.image, r.question, r.answers, r.combines]).encode())
        for image in sorted({record.image for record in records}):
            digest.update(self.image_stamp(image).encode())
        return digest.hexdigest()

    def _shards(self, split: str, task: str, records: Sequence[Record], inputs: str) -> ShardSet:
        folder = self.cache_dir / "shards" / self.NAME / f"{split}-{task}-{inputs[:16]}"
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.parent / ".lock"):
                if not folder.exists():
                    about = {"benchmark": self.NAME, "split": split, "task": task, "inputs_sha256": inputs}
                    write_shards(folder, records, self.read_image, self.settings.images_per_shard, **about)
        return ShardSet(folder)


@dataclass
class FolderSettings(BuilderSettings):
    root: str = MISSING
    images: str = "images"  # like every other path, relative to `root` unless absolute


class FolderBuilder(ContinualBuilder):
    """A benchmark read from files that the user downloaded."""

    def __init__(self, cfg: Any = None) -> None:
        super().__init__(cfg)
        self.root = Path(self.settings.root).expanduser()
        if not self.root.is_dir():
            raise UserError(f"datasets.{self.NAME}.root: {self.root} is not a folder")
        self.image_dir = self.path(self.settings.images)

    def path(self, name: str) -> Path:
        return self.root / Path(name).expanduser()

    def read_image(self, name: str) -> bytes:
        return (self.image_dir / name).read_bytes()

    def image_stamp(self, name: str) -> str:
        path = self.image_dir / name
        if not path.is_file():
            raise UserError(f"the image {path} is missing; datasets.{self.NAME}.images names the image folder")
        status = path.stat()
        return f"{path.absolute()} {status.st_size} {status.st_mtime_ns}"
