"""A user's own tasks, from a folder with `train` and `test` files."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import abspath
from pathlib import Path
from typing import Any

from lavis.common.registry import registry

from lavis_cl.datasets.base import FolderBuilder
from lavis_cl.datasets.readers.own import as_typed, for_scorer, has_votes, read_labelled
from lavis_cl.datasets.readers.rows import SUFFIXES
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.selection import SPLITS
from lavis_cl.datasets.settings import HoldOutSettings
from lavis_cl.errors import UserError

logger = logging.getLogger(__name__)


@dataclass
class CustomSettings(HoldOutSettings):
    images: str = "."  # beside each file
    train_file: str | None = None  # once one of the two is set, no other file is read
    test_file: str | None = None
    task: str | None = None  # of every question, where the files name none


@registry.register_builder("custom")
class CustomBuilder(FolderBuilder):
    NAME = "custom"
    Settings = CustomSettings

    def locate_sources(self) -> None:
        """Reads the files too, since they name the tasks."""
        super().locate_sources()
        self._tasks: dict[str, str] = {}  # by case-folded name: the first spelling counts
        self._records: list[tuple[str, Record]] = []
        first_use: dict[str, str] = {}
        files = self._files()
        learned = {task.casefold(): task for task in self.learned}
        first = next(iter(files))  # it names the tasks, in their order
        for split, path in files.items():
            is_apart = self.settings.images == "." and not path.parent.samefile(self.root)
            folder = str(path.parent.absolute()) if is_apart else ""
            for where, record in read_labelled(path, split, self.images, self.settings.encoding, self._task, folder):
                if split == first:
                    self._tasks.setdefault(record.task.casefold(), learned.get(record.task.casefold(), record.task))
                if (task := self._tasks.get(record.task.casefold())) is None:
                    raise UserError(f"{where}: the task '{record.task}' has no question in {files[first]}")
                if record.id in first_use:
                    raise UserError(f"{where}: the question id {record.id} is also in {first_use[record.id]}")
                first_use[record.id] = where
                self._records.append((split, replace(record, task=task)))
        if "val" not in files:
            self.held_out = self.settings.val_fraction

        asked = [(s, (abspath(self.images.folder / r.image), r.question.casefold())) for s, r in self._records]
        trained = {pair for split, pair in asked if split == "train"}
        self._leaks = sum(pair in trained for split, pair in asked if split != "train")
        if self._leaks:
            logger.warning(self.describe()["note"])

    def all_tasks(self) -> Sequence[str]:
        return list(self._tasks.values())

    def read_records(self) -> Iterator[tuple[str, Record]]:
        return ((split, for_scorer(record, self.scorer)) for split, record in self._records)

    def describe(self) -> dict[str, Any]:
        leaks = f" {self._leaks} held-out questions also occur in train, with the same image." if self._leaks else ""
        return {"note": f"The user's own files.{leaks}"}

    def default_scorer(self) -> str:
        tested = [record for split, record in self._records if split == "test"]
        if (votes := has_votes(tested or [record for _, record in self._records])) is not None:
            return "vqa" if votes else "text"
        raise UserError(
            f"some test questions have ten answers and others fewer; set {self.key}.scorer to text, which accepts any "
            "of them, or to vqa, which counts them as votes"
        )

    @property
    def _task(self) -> str | None:
        return None if self.settings.task is None else as_typed(self.settings.task, f"{self.key}.task")

    def _files(self) -> dict[str, Path]:
        """By split."""
        named = {"train": self.settings.train_file, "test": self.settings.test_file}
        if any(named.values()):
            files = {
                split: self.need_for(split, name, advice=f"see {self.key}.{split}_file")
                for split, name in named.items()
                if name
            }
        else:
            files = {split: self._file(split) for split in SPLITS}
        if not (found := {split: path for split, path in files.items() if path}):
            raise UserError(f"{self.key}.test_file is not set")
        return found

    def _file(self, split: str) -> Path | None:
        named = sorted(path for path in self.root.iterdir() if path.stem.casefold() == split and path.is_file())
        found = [path for path in named if path.suffix.lower() in SUFFIXES]
        if len(found) > 1:
            raise UserError(f"{self.root} holds {' and '.join(path.name for path in found)}; keep one of them")
        if not found and split != "val" and not (split == "train" and self.scoring_only):
            advice = f"; save {named[0].name} as CSV" if named else ""
            raise UserError(f"{self.root} has no {split}.jsonl, {split}.json or {split}.csv{advice}")
        return found[0] if found else None
