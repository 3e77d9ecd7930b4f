"""A user's own tasks, from a folder with `train` and `test` files."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from lavis_cl.config.roles import FREE, RECORDED
from lavis_cl.datasets.base import FolderBuilder
from lavis_cl.datasets.copies import count_leaks
from lavis_cl.datasets.readers.cells import as_typed, task_key
from lavis_cl.datasets.readers.own import ID_ADVICE, OwnFile, Reading, has_votes, task_of, with_normalized_votes
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.selection import SPLITS, Selection, is_held_out
from lavis_cl.datasets.settings import HoldOutSettings
from lavis_cl.datasets.split_files import USUAL_NAMES, files_named, look_alikes, split_file
from lavis_cl.errors import UserError
from lavis_cl.metrics.answers import fewest_references
from lavis_cl.storage.results import BenchmarkInfo


@dataclass
class CustomSettings(HoldOutSettings):
    images: Annotated[str, FREE] = "."  # beside each file
    train_file: Annotated[str | None, FREE] = None  # once this or `test_file` is set, only the named files are read
    val_file: Annotated[str | None, FREE] = None
    test_file: Annotated[str | None, FREE] = None
    train_images: Annotated[str | None, FREE] = None  # in place of `images`, for one split
    val_images: Annotated[str | None, FREE] = None
    test_images: Annotated[str | None, FREE] = None
    task: Annotated[str | None, RECORDED] = None  # of every question, where the files name none
    ignore_ids: Annotated[bool | None, RECORDED] = None


class CustomBuilder(FolderBuilder):
    NAME = "custom"
    Settings = CustomSettings

    _old_root: Path | None = None

    def locate_sources(self) -> None:
        """Reads the files too, since they name the tasks."""
        super().locate_sources()
        self.images.advice += ", and train_images, val_images and test_images name one for each split"
        self._val_fault: UserError | None = None
        try:
            self._read_all(files := self._files(USUAL_NAMES["val"]))
        except UserError as fault:  # if it lies in a `dev.json` or the like, it matters only when that is scored
            self._read_all(files := self._files(["val"]))
            self._val_fault = fault
        self._warn_of_unread(files)
        self._leaks: int | None = None

    def select(self, eval_split: str = "test") -> Selection:
        if eval_split == "val" and self._val_fault:
            raise self._val_fault
        self._count_leaks()
        return super().select(eval_split)

    def reading(self) -> list[Any]:
        return [*super().reading(), self._old_root, self._read_files, str(self._val_fault)]

    def _count_leaks(self) -> int:
        if self._leaks is None:
            self._leaks = count_leaks(self._of("train"), self._of("val", "test"), self.images, self.watch)
            if self._leaks:
                self.warn(self.describe()["note"])
        return self._leaks

    def read_as_first_release(self) -> None:
        super().read_as_first_release()
        self.locate_sources()
        self.scorer = self.chosen_scorer()

    def name_images_under(self, old_root: str) -> None:
        self._old_root = Path(old_root)
        self.locate_sources()

    def all_tasks(self) -> Sequence[str]:
        return list(self._tasks.values())

    def read_records(self) -> Iterator[tuple[str, Record]]:
        if self.first_release and fewest_references(self.scorer) > 1:
            return ((split, with_normalized_votes(record)) for split, record in self._records)
        return iter(self._records)

    def describe(self) -> dict[str, Any]:
        count = self._count_leaks()
        leaks = f" {count} held-out questions also occur in train, with the same image." if count else ""
        return {"note": f"The user's own files.{leaks}"}

    def info(self, eval_split: str) -> BenchmarkInfo:
        """Images are held out by name, which can part a photo from its copy."""
        info = super().info(eval_split)
        if info.held_out:
            held = [record for record in self._of("train") if is_held_out(record.image, self.held_out)]
            kept = [record for record in self._of("train") if not is_held_out(record.image, self.held_out)]
            if leaks := count_leaks(kept, held, self.images, self.watch):
                self.warn(note := f"{leaks} validation questions also occur in train, with a copy of their image.")
                return info.model_copy(update={"note": f"{info.note} {note}"})
        return info

    def chosen_scorer(self) -> str:
        """On users' files, `vqa` has always meant that the votes are normalised too."""
        return self.votes_scorer if self.settings.scorer == "vqa" else super().chosen_scorer()

    def default_scorer(self) -> str:
        if (votes := has_votes(self._of("test") or self._of(*SPLITS))) is not None:
            return self.votes_scorer if votes else "text"
        raise UserError(
            f"some test questions have ten answers and others fewer; set {self.key}.scorer to text, which accepts any "
            "of them, or to vqa_normalized, which counts them as votes"
        )

    def _of(self, *splits: str) -> list[Record]:
        return [record for split, record in self._records if split in splits]

    def _read_all(self, files: dict[str, Path]) -> None:
        self._read_files = files
        self.held_out = 0.0 if "val" in files else self.settings.val_fraction
        self._tasks: dict[str, str] = {}  # by `task_key`: the first spelling counts
        self._records: list[tuple[str, Record]] = []
        self._first_use: dict[str, str] = {}  # id -> file and line
        for split in files:
            self._read(split, files)

    def _read(self, split: str, files: dict[str, Path]) -> None:
        """Adds the file's tasks, and the records of those that `task_order` does not leave out."""
        settings, path = self.settings, self.watch(files[split])
        chosen = set(map(task_key, settings.task_order)) if isinstance(settings.task_order, list) else None
        learned = {task_key(task): task for task in self.learned}
        only_task = None if settings.task is None else as_typed(settings.task, f"{self.key}.task")
        file = OwnFile(
            path, split, Reading(settings.encoding, bool(settings.ignore_ids), self.first_release, self.warn)
        )
        prefix, folder = self._image_folder(split, path)
        untrained: Counter[str] = Counter()
        for number, row in file.rows():
            key = task_key(name := task_of(row, only_task))
            if split == "train" or "train" not in files:
                self._tasks.setdefault(key, learned.get(key, name))
            if chosen is not None and key not in chosen:
                untrained.update([] if key in self._tasks else [name])
                continue
            if key not in self._tasks:
                raise UserError(
                    f"{row.where}: the task '{name}' has no question in {files['train']}; correct its name, or list "
                    f"the other tasks in {self.key}.task_order"
                )
            record = file.record(number, row, self._tasks[key])
            self._claim_id(record.id, row.where, path)
            image = posixpath.join(prefix, record.image)
            self.images.first_use.setdefault(image, row.where)
            if prefix:
                self.images.elsewhere[image] = folder / record.image
            self._records.append((split, replace(record, image=image)))
        if untrained:
            names = ", ".join(f"'{name}'" for name, _ in untrained.most_common(5))
            self.warn(
                f"{path}: {untrained.total()} questions are left out, as train lacks their tasks, such as {names}."
            )

    def _claim_id(self, id: str, where: str, path: Path) -> None:
        if earlier := self._first_use.get(id):
            used = "used already, in" if earlier.startswith(f"{path},") else "also in"
            raise UserError(
                f"{where}: the question id {id} is {used} {earlier}. {ID_ADVICE}, or set {self.key}.ignore_ids=true"
            )
        self._first_use[id] = where

    def _image_folder(self, split: str, file: Path) -> tuple[str, Path]:
        """What the names of the file's images start with, and where they are. Names enter the data's checksums."""
        if own := getattr(self.settings, f"{split}_images"):
            return f"{split}_images", self.path(own)
        if self.settings.images != "." or file.parent.samefile(self.root):
            return "", self.images.folder
        folder, root = file.parent.absolute(), self.root.absolute()
        if self._old_root and folder.is_relative_to(root):
            return str(self._old_root / folder.relative_to(root)), folder
        return str(folder), folder

    @property
    def _are_files_named(self) -> bool:
        return bool(self.settings.train_file or self.settings.test_file)

    def _files(self, val_names: Sequence[str]) -> dict[str, Path]:
        """By split."""
        files = {}
        for split in SPLITS:
            if name := getattr(self.settings, f"{split}_file"):
                files[split] = self.need_for(split, name, advice=f"see {self.key}.{split}_file")
            elif not self._are_files_named:
                files[split] = self._usual_file(
                    split, val_names if split == "val" and not self.first_release else [split]
                )
        if not (found := {split: path for split, path in files.items() if path}):
            raise UserError(f"{self.key}.test_file is not set")
        return found

    def _usual_file(self, split: str, names: Sequence[str]) -> Path | None:
        found = split_file(self.root, names)
        if not found and split != "val" and not (split == "train" and self.scoring_only):
            advice = f"; {self.key}.train_file and test_file can name other files"
            if named := files_named(self.root, [split]):
                advice = f"; save {named[0].name} as CSV"
            raise UserError(f"{self.root} has no {split}.jsonl, {split}.json or {split}.csv{advice}")
        return found

    def _warn_of_unread(self, files: dict[str, Path]) -> None:
        for split in SPLITS:
            if getattr(self.settings, f"{split}_images") and split not in files and not self.scoring_only:
                self.warn(f"{self.key}.{split}_images is ignored, as no {split} file is read.")
        alike = look_alikes(self.root)
        if self._are_files_named:  # the user has chosen, so only a split that is left without a file is worth a word
            lacking = [] if self.scoring_only else [split for split in SPLITS if split not in files]
            alike = [path for path in alike if any(path.stem.casefold() in USUAL_NAMES[split] for split in lacking)]
        read = [*files.values(), *map(self.path, filter(None, [self.settings.compositional_file]))]
        if unread := [path.name for path in alike if path.resolve() not in map(Path.resolve, read)]:
            self.warn(
                f"Not read in {self.root}: {', '.join(unread)}. {self.key}.train_file, val_file and test_file each "
                "name one CSV or JSON file to read."
            )
