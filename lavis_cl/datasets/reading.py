"""The first step from files to shards: a benchmark's reader returns all its records. It opens no image."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from lavis_cl.config.paths import user_path
from lavis_cl.config.roles import Role, declared_roles
from lavis_cl.datasets.checksums import FileChecksums, stamp_at
from lavis_cl.datasets.files.layout import Layout, QuestionFile, read_rows
from lavis_cl.datasets.files.questions import parse_rows, read_questions, settle
from lavis_cl.datasets.files.rows import Row, is_blank, tags_in, task_key
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.regions import RegionFiles
from lavis_cl.datasets.scorer_fit import default_scorer
from lavis_cl.datasets.settings import DataSettings, FolderSettings, GeneralSettings, cache_folder
from lavis_cl.datasets.sources import Entry, FileImage, ImageSource
from lavis_cl.errors import UserError, unknown
from lavis_cl.metrics.answers import SCORERS
from lavis_cl.seeds import stable_hash

SPLITS = ("train", "val", "test")
TAGGED = "tagged"  # the test in `compositional_file`


@dataclass(frozen=True)
class ExtraTest:
    """Questions that belong to no single task. They are scored, and never trained on."""

    splits: Mapping[str, Sequence[Entry]]  # those of `train` serve where validation images are held out
    scorer: str
    is_general: bool = False  # or else compositional


@dataclass(frozen=True)
class Data:
    """All that a benchmark's files hold."""

    tasks: Sequence[str]  # in their usual order
    splits: Mapping[str, Sequence[Entry]]  # without `val`, training images are held out for it
    scorer: str | Mapping[str, str]  # of all tasks, or of each
    note: str = ""  # what a reader of the numbers must know
    reconstruction: bool = False  # whether we rebuilt the benchmark from its description
    extra_tests: Mapping[str, ExtraTest] = field(default_factory=dict)
    other_orders: Mapping[str, Sequence[str]] = field(default_factory=dict)  # published ones; `order1` is the usual
    train_scorers: Mapping[str, str] = field(default_factory=dict)  # where training questions need another scorer
    answer_tokens: Mapping[str, int] = field(default_factory=dict)  # for the tasks that have their own limit
    conditions: Mapping[str, Any] = field(default_factory=dict)  # to be the same in training and in scoring, by key
    keeps_lines: bool = True  # whether a line break in a question is meant
    object_groups: bool = False  # whether each task's groups are learned in turn
    novel_group: int | None = None  # the object group that only the first task trains on
    novel_tasks: Sequence[str] = ()  # those whose scores on that group are averaged
    faults: Mapping[str, str] = field(default_factory=dict)  # why a split could not be read, in case a run needs it
    warnings: Sequence[str] = ()
    stamps: Mapping[str, str] | None = None  # of each file that was read or looked for, if all are known

    def scorer_of(self, task: str, split: str = "test") -> str:
        usual = self.scorer if isinstance(self.scorer, str) else self.scorer[task]
        return usual if split == "test" else self.train_scorers.get(task, usual)


@dataclass(frozen=True)
class DataConfig:
    """One section under `datasets`, checked."""

    name: str
    reader: type["Reader"]
    settings: Any
    key: str  # as in messages: `datasets.<name>`

    @property
    def cache_dir(self) -> Path:
        return cache_folder(self.settings.cache_dir)

    @property
    def root(self) -> Path:
        return user_path(getattr(self.settings, "root", ".")).absolute()

    @property
    def roles(self) -> dict[str, Role]:
        sections = {self.key: self.settings} | self.settings.inner_sections(self.key)
        return {k: role for key, inner in sections.items() for k, role in declared_roles(type(inner), key).items()}

    def file_checksums(self, cache_dir: Path | None = None, read_only: bool = False) -> FileChecksums:
        name = f"images-{stable_hash(str(self.root)):016x}.json"
        return FileChecksums((cache_dir or self.cache_dir) / "listings" / name, read_only)


class Reader(ABC):
    """A benchmark. An instance serves one reading."""

    Settings: ClassVar[type[DataSettings]] = DataSettings
    PUBLISHED_COUNTS: ClassVar[Mapping[str, Mapping[str, int | str]]] = {}  # of questions, by split and task

    def __init__(self, config: DataConfig, learned: Sequence[str] | None = None) -> None:
        """`learned` are the tasks, if any, of a model that is only scored. The training files may then be absent."""
        self.settings, self.key = config.settings, config.key
        self.learned, self.trains = learned or (), learned is None
        self.stamps: dict[str, str] = {}
        self.watches_all = True  # a data set on the hub has no file to watch

    @abstractmethod
    def read(self) -> Data: ...

    def is_chosen(self, task: str) -> bool:
        """A reader may leave out the questions of a task that `task_order` does not name."""
        order = self.settings.task_order
        return not isinstance(order, list) or task_key(task) in map(task_key, order)

    def path(self, name: str) -> Path:
        return user_path(name)

    @property
    def image_folder(self) -> Path | None:
        return None

    def watch(self, path: Path) -> Path:
        """Call it before reading or seeking a file: the records are read anew when it changes."""
        self.stamps.setdefault(str(path.absolute()), stamp_at(path))
        return path


class FolderReader(Reader):
    """A benchmark in files under `root`."""

    Settings: ClassVar[type[DataSettings]] = FolderSettings

    def __init__(self, config: DataConfig, learned: Sequence[str] | None = None) -> None:
        super().__init__(config, learned)
        self.root = user_path(self.settings.root)
        if not self.root.is_dir():
            raise UserError(f"{self.key}.root: {self.root} is not a folder")
        self._images: dict[str, ImageSource] = {}

    def path(self, name: str) -> Path:
        return self.root / user_path(name)

    @cached_property
    def image_folder(self) -> Path:
        return self.path(self.settings.images).absolute()

    def entry(self, record: Record) -> Entry:
        """With the image that it names, in the folder `images`."""
        if record.image and record.image not in self._images:
            self._images[record.image] = FileImage.at(self.image_folder, record.image)
        return Entry(record, self._images.get(record.image))

    def find(self, *names: str) -> Path | None:
        """The first of these that is in `root`, or in its `annotations` folder, where LAVIS keeps them."""
        paths = (folder / user_path(name) for name in names for folder in (self.root, self.path("annotations")))
        return next((path for path in paths if self.watch(path).exists()), None)

    def need(
        self, *names: str, advice: str = "`lavis-cl list` with the benchmark's name says what to download"
    ) -> Path:
        path = self.find(*names)
        if path is None:
            raise UserError(f"{self.root} has no {' or '.join(names)}; {advice}")
        return path

    def need_for(self, split: str, *names: str, **advice: str) -> Path | None:
        """`need`, except that scoring does without the training files."""
        return self.find(*names) if split == "train" and not self.trains else self.need(*names, **advice)


def read_data(config: DataConfig, learned: Sequence[str] | None = None) -> Data:
    """The benchmark's own records, and those of the user's files of compositional and general questions."""
    settings, reader = config.settings, config.reader(config, learned)
    data = reader.read()
    if settings.scorer and not settings.inner_sections(config.key):  # where each section may have its own
        data = replace(data, scorer=settings.scorer, train_scorers={})
    tests = dict(data.extra_tests)
    if settings.compositional_file:
        tests[TAGGED] = _tagged_test(reader, data)
    for name, general in settings.general_sets(config.key).items():
        if name in tests or (isinstance(settings.general_file, dict) and task_key(name) in map(task_key, data.tasks)):
            raise UserError(f"{config.key}.general_file: a task or another test is named '{name}' too; rename the set")
        tests[name] = _general_test(reader, name, general, data)
    data = replace(data, extra_tests=tests)
    if getattr(settings, "region_files", None):
        files = [reader.watch(reader.path(name)) for name in settings.region_files]
        data = _with_regions(data, RegionFiles(files, f"{config.key}.region_files"))
    is_ours = config.reader.__module__.startswith("lavis_cl.")  # another may read files that it does not watch
    return replace(data, stamps=reader.stamps if is_ours and reader.watches_all else None)


def _general_test(reader: Reader, name: str, general: GeneralSettings, data: Data) -> ExtraTest:
    path, has_keys = reader.watch(reader.path(general.file)), isinstance(reader.settings.general_file, dict)
    images = reader.path(general.images) if general.images else path.parent
    key = f"{reader.key}.general_file.{name}" if has_keys else ""
    file = QuestionFile(path, images, general, reader.settings.encoding, key)
    entries = read_questions(file, name)
    return ExtraTest({"test": entries}, general.scorer or _scorer_for(file, entries, data), is_general=True)


def _tagged_test(reader: Reader, data: Data) -> ExtraTest:
    """Where there is no such file, a row may name an image as the benchmark's test questions do."""
    settings = reader.settings
    path, named = reader.watch(reader.path(settings.compositional_file)), settings.compositional_images
    images = reader.path(named) if named else reader.image_folder or path.parent
    # The experts have learned to answer under the tasks' instruction.
    layout = Layout(ignore_fields=settings.ignore_fields, instruction=getattr(settings, "instruction", None))
    file = QuestionFile(path, images, layout, settings.encoding)
    rows = list(read_rows(file))
    (entries,) = settle([parse_rows(file, ((row, TAGGED) for row in rows))], file)
    tested = {entry.record.image: entry.image for entry in data.splits.get("test", ())}
    tagged = []
    for row, (record, image, where) in zip(rows, entries, strict=True):
        if isinstance(image, FileImage) and not os.path.exists(reader.watch(Path(image.path))):
            image = tested.get(record.image, image)
        tagged.append(Entry(replace(record, combines=_combined_tasks(row, data.tasks)), image, where))
    return ExtraTest({"test": tagged}, _scorer_for(file, tagged, data))


def _combined_tasks(row: Row, tasks: Sequence[str]) -> tuple[str, ...]:
    known = {task_key(task): task for task in tasks}
    tags = tags_in(row, "task" if is_blank(row.fields.get("tasks")) and "task" in row.fields else "tasks")
    for tag in tags:
        if task_key(tag) not in known:
            raise UserError(f"{row.where}: {unknown('task', tag, tasks)}")
    return tuple(sorted({known[task_key(tag)] for tag in tags}))


def _scorer_for(file: QuestionFile, entries: Sequence[Entry], data: Data) -> str:
    scorer = default_scorer([entry.record for entry in entries])
    if scorer is None:
        raise UserError(f"{file.source} gives ten answers to some questions and fewer to others; give all or none ten")
    if scorer == "text" and isinstance(data.scorer, str) and data.scorer in SCORERS.keys() - {"text"}:
        scorer = "gqa"
    return scorer


def _with_regions(data: Data, regions: RegionFiles) -> Data:
    def of(splits: Mapping[str, Sequence[Entry]]) -> dict[str, list[Entry]]:
        return {
            split: [entry._replace(image=regions.of(entry.record.image)) for entry in entries]
            for split, entries in splits.items()
        }

    tests = {name: replace(test, splits=of(test.splits)) for name, test in data.extra_tests.items()}
    return replace(data, splits=of(data.splits), extra_tests=tests)
