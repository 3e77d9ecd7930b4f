"""A user's own tasks, from a folder with `train` and `test` files.

The validation file is called `val`, `valid`, `validation`, `validate` or `dev`. One file can hold several splits, if a
field `split` names each row's and both `train_file` and `test_file` name the file.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lavis_cl.datasets.benchmarks.custom_files import SPLIT_NAMES, CustomSettings, Source
from lavis_cl.datasets.files.layout import QuestionFile, read_rows
from lavis_cl.datasets.files.questions import parse_rows, settle
from lavis_cl.datasets.files.rows import Row, as_typed, is_blank, task_key, text_in
from lavis_cl.datasets.reading import Data, DataConfig, FolderReader
from lavis_cl.datasets.scorer_fit import default_scorer
from lavis_cl.datasets.sources import Entry
from lavis_cl.errors import UserError

Splits = dict[str, list[Entry]]
_SPLIT_OF = {name: split for split, names in SPLIT_NAMES.items() for name in names}


class Custom(FolderReader):
    Settings = CustomSettings

    def __init__(self, config: DataConfig, learned: Sequence[str] | None = None) -> None:
        super().__init__(config, learned)
        self._tasks: dict[str, str] = {}  # by `task_key`. A checkpoint's spelling counts, or else the first.
        self._warnings: list[str] = []
        self._faults: dict[str, str] = {}

    def read(self) -> Data:
        splits: Splits = {}
        scorers, answer_tokens, has_val = {}, {}, set()
        for source in self._sources():
            own = self._read(source)
            has_val.add("val" in own)
            for split, entries in own.items():
                splits.setdefault(split, []).extend(entries)
            for task in {entry.record.task for entries in own.values() for entry in entries}:
                scorers[task] = source.settings.scorer or _scorer(task, own, source.key)
                if source.settings.max_answer_tokens:
                    answer_tokens[task] = source.settings.max_answer_tokens
        if len(has_val) > 1:
            self._faults.setdefault("val", f"in {self.key}.tasks, every task or none must have validation data")
        distinct = set(scorers.values()) or {"text"}
        return Data(
            tasks=list(self._tasks.values()),
            splits={split: entries for split, entries in splits.items() if split not in self._faults},
            scorer=distinct.pop() if len(distinct) == 1 else scorers,
            note="The user's own files.",
            answer_tokens=answer_tokens,
            faults=self._faults,
            warnings=self._warnings,
        )

    def _sources(self) -> list[Source]:
        sections = self.settings.inner_sections(self.key).items()
        every = [Source(self, key, own, task) for (key, own), task in zip(sections, self.settings.tasks, strict=True)]
        chosen = [source for source in every if self.is_chosen(str(source.task))]
        return chosen or every or [Source(self, self.key, self.settings)]

    def _read(self, source: Source) -> Splits:
        """A fault in a validation file that the user did not name stops only a run that needs it."""
        files = source.files()
        self.watches_all = self.watches_all and not source.settings.dataset
        general = [one.file for one in self.settings.general_sets(self.key).values()]
        others = [self.path(name) for name in (self.settings.compositional_file, *general) if name]
        self._warnings += source.warnings(files, others)
        parsed = {
            split: parse_rows(files[split], self._rows(source, files, split)) for split in files if split != "val"
        }
        first = next(iter(files.values()))
        try:
            val = {"val": parse_rows(files["val"], self._rows(source, files, "val"))} if "val" in files else {}
            splits = dict(zip(parsed | val, settle([*(parsed | val).values()], first), strict=True))
        except UserError as fault:
            splits = dict(zip(parsed, settle([*parsed.values()], first), strict=True))
            if source.settings.val_file or source.settings.val_split:
                raise
            self._faults["val"] = str(fault)
            self._warnings.append(f"The validation file cannot be used: {fault}")
        return {split: [_under(source.task, entry) for entry in entries] for split, entries in splits.items()}

    def _rows(self, source: Source, files: Mapping[str, QuestionFile], split: str) -> Iterator[tuple[Row, str]]:
        """Adds the file's tasks, and yields the rows of those that `task_order` does not leave out."""
        file, given = files[split], source.task or self.settings.task
        only_task = None if given is None else as_typed(given, f"{self.key}.task")
        learned, untrained = {task_key(task): task for task in self.learned}, Counter[str]()
        for row in _rows_of_split(files, split):
            name = only_task if source.task and only_task else _task_of(row, only_task)
            key = task_key(name)
            if split == "train" or "train" not in files or key in learned:
                self._tasks.setdefault(key, learned.get(key, name))
            if key in self._tasks and self.is_chosen(name):
                yield row, self._tasks[key]
            elif self.is_chosen(name):
                raise UserError(
                    f"{row.where}: the task '{name}' has no question in {files['train'].source}; correct its name, or "
                    f"list the other tasks in {self.key}.task_order"
                )
            elif key not in self._tasks:
                untrained[name] += 1
        if untrained:
            names = ", ".join(f"'{name}'" for name, _ in untrained.most_common(5))
            self._warnings.append(
                f"{file.source}: {untrained.total()} questions are left out, as train lacks their tasks: {names}."
            )


def _rows_of_split(files: Mapping[str, QuestionFile], split: str) -> Iterator[Row]:
    """A file that is named for several splits is parted by its field `split`. In any other, that has one value."""
    file, first = files[split], None
    is_shared = sum(other.source == file.source for other in files.values()) > 1
    for row in read_rows(file):
        named = None if is_blank(row.fields.get("split")) else text_in(row, "split").casefold()
        first = first or named
        if is_shared and "split" in row.fields:
            if named not in _SPLIT_OF:
                raise UserError(f"{row.where}: the field 'split' must be train, val or test")
            if _SPLIT_OF[named] == split:
                yield row
        elif split == "train" and _SPLIT_OF.get(named or "") == "test" and named == first:
            way_out = file.way_out("ignore_fields=[split] to train on it")
            raise UserError(f"{row.where}: the field 'split' says that this is a test question; take it out{way_out}")
        elif named and named != first:
            raise UserError(
                f"{row.where}: the field 'split' is '{named}' here, and '{first}' before. To part the file by it, name "
                f"it as both {file.key}.train_file and test_file{file.way_out('ignore_fields=[split] to use all rows')}"
            )
        else:
            yield row


def _task_of(row: Row, task: str | None) -> str:
    """The task that the row names, or `task`, which is that of every row if it is given."""
    if not task and "task" not in row.fields:
        raise UserError(f"{row.where}: 'task' is missing; add the field, or give --task or datasets.custom.task")
    own = task if task and is_blank(row.fields.get("task")) else text_in(row, "task")
    if task and task_key(own) != task_key(task):
        raise UserError(f"{row.where}: this question is of the task '{own}', and all were said to be of '{task}'")
    return task or own


def _under(task: str | None, entry: Entry) -> Entry:
    """The data sets of two tasks may well use the same ids and names."""
    record = entry.record
    if not task:
        return entry
    id, image = (name and f"{record.task}/{name}" for name in (record.id, record.image))
    return entry._replace(record=replace(record, id=id, image=image))


def _scorer(task: str, splits: Splits, key: str) -> str:
    by_split = {split: [e.record for e in entries if e.record.task == task] for split, entries in splits.items()}
    scorer = default_scorer(by_split.get("test") or [record for own in by_split.values() for record in own])
    if scorer is None:
        raise UserError(
            f"in task '{task}', some test questions have ten answers and others fewer; set {key}.scorer to text, which "
            "accepts any of them, or to vqa_normalized, which counts them as votes"
        )
    return scorer
