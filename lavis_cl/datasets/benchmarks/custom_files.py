"""The keys of `custom`, and which files or Hugging Face splits one set of them names."""

import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

from lavis_cl.config.roles import FREE, RECORDED
from lavis_cl.config.settings import POSITIVE, one_of, parse_settings, require
from lavis_cl.datasets.files import layout, text_files
from lavis_cl.datasets.files.arrow_files import HubSplit
from lavis_cl.datasets.files.layout import Layout, QuestionFile
from lavis_cl.datasets.reading import SPLITS, FolderReader
from lavis_cl.datasets.settings import FolderSettings
from lavis_cl.errors import UserError
from lavis_cl.metrics.scorers import SCORER_NAMES

SPLIT_NAMES = {
    "train": ("train",),
    "val": ("val", "valid", "validation", "validate", "dev"),  # the first that is there serves
    "test": ("test",),
}
_SPLIT_WORDS = {*(name for names in SPLIT_NAMES.values() for name in names), "training", "testing", "trainval", "eval"}
_TABLES = (*layout.SUFFIXES, ".xls", ".ods", ".ndjson", ".txt")
_PLACES = ("folder", "dataset", "train_file", "val_file", "test_file")


@dataclass(frozen=True)
class SourceSettings(Layout):
    """A task under `tasks` can set each of these for itself."""

    folder: Annotated[str, FREE] = "."
    """The folder in which the files are looked for."""
    images: Annotated[str, FREE] = "."
    """The folder of the images. By default they are beside each file."""
    train_file: Annotated[str | None, FREE] = None
    """The file of training questions. Once this or `test_file` is set, only the named files are read."""
    val_file: Annotated[str | None, FREE] = None
    """The file of validation questions."""
    test_file: Annotated[str | None, FREE] = None
    """The file of test questions."""
    train_images: Annotated[str | None, FREE] = None
    """The folder of the training images, in place of `images`."""
    val_images: Annotated[str | None, FREE] = None
    """The same for validation."""
    test_images: Annotated[str | None, FREE] = None
    """The same for testing."""
    dataset: Annotated[str | None, FREE] = None
    """The name or folder of a Hugging Face data set, in place of the files."""
    dataset_config: Annotated[str | None, FREE] = None
    """Its configuration, if it has several."""
    train_split: Annotated[str, FREE] = "train"
    """Its split to train on."""
    val_split: Annotated[str | None, FREE] = None
    """Its split for validation."""
    test_split: Annotated[str, FREE] = "test"
    """Its split to test on."""
    scorer: Annotated[str | None, RECORDED, one_of(*SCORER_NAMES)] = None
    """By default, the scorer follows from each task's test questions."""
    max_answer_tokens: Annotated[int | None, RECORDED, POSITIVE] = None
    """The most tokens in an answer. By default, this follows from the training answers."""

    def __post_init__(self) -> None:
        Layout.__post_init__(self)
        require(not (self.dataset and (self.train_file or self.val_file or self.test_file)), "dataset names no files")


@dataclass(frozen=True)
class CustomSettings(SourceSettings, FolderSettings):
    task: Annotated[str | None, RECORDED] = None
    """The task of every question, for files that name none."""
    tasks: Annotated[dict[str, Any], FREE] = field(default_factory=dict)
    """Gives each task its own data set, as a section with the keys that describe one."""

    def __post_init__(self) -> None:
        SourceSettings.__post_init__(self)
        FolderSettings.__post_init__(self)
        given = [key for key in _PLACES if getattr(self, key) != getattr(SourceSettings, key)]
        require(
            not self.tasks or not (given or self.task),
            f"tasks gives each its own data, so leave out {[*given, 'task'][0]}",
        )

    def inner_sections(self, key: str) -> dict[str, SourceSettings]:
        """A task takes the keys that it does not set from the section around it."""
        every = asdict(self)
        shared = {own.name: every[own.name] for own in fields(SourceSettings)}
        sections = {f"{key}.tasks.{task}": own for task, own in self.tasks.items()}
        return {
            name: parse_settings(SourceSettings, shared | own if isinstance(own, dict) else own, name)
            for name, own in sections.items()
        }


@dataclass(frozen=True)
class Source:
    """The data set of one task, or of all."""

    reader: FolderReader
    key: str
    settings: SourceSettings
    task: str | None = None  # under `tasks`

    @property
    def folder(self) -> Path:
        return self.reader.path(self.settings.folder)

    def path(self, name: str) -> Path:
        return self.folder / Path(name).expanduser()

    def files(self) -> dict[str, QuestionFile]:
        """By split."""
        if not self.reader.watch(self.folder).is_dir():
            raise UserError(f"{self.key}.folder: {self.folder} is not a folder")
        found = {split: self._source(split) for split in SPLITS}
        if not any(found.values()):
            raise UserError(f"{self.key}.test_file is not set")
        encoding = self.reader.settings.encoding
        return {
            split: QuestionFile(source, self._image_folder(split, source), self.settings, encoding, self.key)
            for split, source in found.items()
            if source
        }

    def _source(self, split: str) -> Path | HubSplit | None:
        settings, named = self.settings, getattr(self.settings, f"{split}_file")
        if settings.dataset:
            folder, name = self.path(settings.dataset), getattr(settings, f"{split}_split")
            dataset = str(folder) if folder.is_dir() else settings.dataset
            return HubSplit(dataset, settings.dataset_config, name) if name else None
        if named:
            named = named if settings.folder == "." else str(self.path(named).absolute())
            return self.reader.need_for(split, named, advice=f"see {self.key}.{split}_file")
        return None if settings.train_file or settings.test_file else self._usual_file(split)

    def _image_folder(self, split: str, source: Path | HubSplit) -> Path:
        named = getattr(self.settings, f"{split}_images") or self.settings.images
        if named != "." or getattr(self.settings, f"{split}_images"):
            return self.path(named).absolute()
        return (self.path(source.dataset) if isinstance(source, HubSplit) else source.parent).absolute()

    def _usual_file(self, split: str) -> Path | None:
        """Beside files of text, a workbook is most likely what they were saved from, and is not read."""
        names = SPLIT_NAMES[split]
        has_text = any(self._file_named([name], text_files.SUFFIXES) for name in ("train", "test"))
        found = self._file_named(names, text_files.SUFFIXES)
        if not found and not (has_text and split == "val"):
            found = self._file_named(names, layout.SUFFIXES)
        if found or split == "val" or (split == "train" and not self.reader.trains):
            return found and self.reader.watch(found)
        other = [path.name for path in self._files() if path.stem.casefold() == split]
        advice = f"save {other[0]} as CSV" if other else f"{self.key}.train_file and test_file can name other files"
        raise UserError(f"{self.folder} has no {split}.jsonl, {split}.json or {split}.csv; {advice}")

    def _files(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if path.suffix.lower() in _TABLES and path.is_file())

    def _file_named(self, names: Sequence[str], suffixes: Collection[str]) -> Path | None:
        files = [path for path in self._files() if path.suffix.lower() in suffixes]
        for name in names:
            found = [path for path in files if path.stem.casefold() == name]
            if len(found) > 1:
                raise UserError(f"{self.folder} holds {' and '.join(path.name for path in found)}; keep one of them")
            if found:
                return found[0]
        return None

    def warnings(self, files: dict[str, QuestionFile], others: Sequence[Path]) -> list[str]:
        """Of what looks meant for us, and is not read. `others` are read for another purpose."""
        settings = self.settings
        lacking = [split for split in SPLITS if split not in files] if self.reader.trains else []
        warnings = [
            f"{self.key}.{split}_images is ignored, as no {split} file is read."
            for split in lacking
            if getattr(settings, f"{split}_images")
        ]
        tables = [] if settings.dataset else [path for path in self._files() if not path.name.startswith((".", "~$"))]
        if settings.train_file or settings.test_file:  # the user has chosen, and only validation can be overlooked
            alike = [path for path in tables if "val" in lacking and path.stem.casefold() in SPLIT_NAMES["val"]]
        else:
            alike = [path for path in tables if _SPLIT_WORDS & set(re.findall("[a-z]+", path.stem.casefold()))]
        read = {
            path.resolve() for path in (*(file.source for file in files.values()), *others) if isinstance(path, Path)
        }
        if unread := [path.name for path in alike if path.resolve() not in read]:
            warnings.append(
                f"Not read in {self.folder}: {', '.join(unread)}. {self.key}.train_file, val_file and test_file each "
                "name one file to read."
            )
        return warnings
