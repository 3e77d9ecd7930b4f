"""Users' own questions: the fields `image`, `question`, `answer` or `answers`, and `task` or `tasks`."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lavis_cl.datasets.images import ImageFolder, check_image_file
from lavis_cl.datasets.limits import check_record
from lavis_cl.datasets.readers.cells import VQA_ANSWERS, answers_of, as_typed, is_blank, tags_of, task_key, text_of
from lavis_cl.datasets.readers.rows import Row, read_rows, read_text
from lavis_cl.datasets.readers.unread import UnreadFields
from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError, error_context, unknown
from lavis_cl.metrics.answers import normalize

__all__ = [
    "ID_ADVICE",
    "OwnFile",
    "Reading",
    "as_typed",
    "has_votes",
    "read_questions",
    "read_tagged",
    "task_of",
    "with_normalized_votes",
]
ID_ADVICE = "If the field names something else, such as the image, rename it or take it out"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    encoding: str | None = None
    ignore_ids: bool = False
    first_release: bool = False  # cells are read as that release read them
    warn: Callable[[str], None] = logger.warning


class OwnFile:
    """Its rows become records one by one, so that a row that is left out cannot stop a run."""

    def __init__(self, path: Path, id_prefix: str, reading: Reading) -> None:
        self._path, self._id_prefix, self._reading = path, id_prefix, reading
        self._unread = UnreadFields()
        self._remarked: set[str] = set()

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Numbered from 1."""
        number = 0
        for number, row in enumerate(read_rows(self._path, ("image", "question"), self._reading.encoding), 1):
            yield number, row
        if not number:
            raise UserError(f"{self._path} holds no questions")

    def record(self, number: int, row: Row, task: str) -> Record:
        def doubt(remark: str) -> None:
            if remark not in self._remarked:
                self._remarked.add(remark)
                self._reading.warn(f"{row.where}: {remark}")

        for remark in self._unread.remarks(row):
            doubt(remark)
        keys = () if self._reading.ignore_ids else ("question_id", "id")
        key = next((key for key in keys if not is_blank(row.fields.get(key))), None)
        id = text_of(row, key) if key else f"{self._id_prefix}-{number}"
        question, image = text_of(row, "question"), _image(row)
        record = Record(id, image, question, answers_of(row, doubt, self._reading.first_release), task)
        check_record(record, row.where)
        return record


def task_of(row: Row, task: str | None) -> str:
    """The task that the row names, or `task`, which is that of every row if it is given."""
    if not task and "task" not in row.fields:
        raise UserError(f"{row.where}: 'task' is missing; add the field, or give --task or datasets.custom.task")
    own = task if task and is_blank(row.fields.get("task")) else text_of(row, "task")
    if task and task_key(own) != task_key(task):
        raise UserError(f"{row.where}: this question is of the task '{own}', and all were said to be of '{task}'")
    return task or own


def read_questions(path: Path, image: Path | None, encoding: str | None = None) -> list[tuple[str, Path, str]]:
    """(file and line, image, question), from a table or from text with one question per line.

    `image` serves where a row names none.
    """
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    if path.suffix.lower() == ".txt":
        lines = enumerate(read_text(path, encoding).split("\n"), 1)
        rows: Iterable[Row] = (Row(f"{path}, line {n}", {"question": line}) for n, line in lines if line.strip())
    else:
        rows = read_rows(path, ("question",), encoding)
    questions = []
    for row in rows:
        if "image" not in row.fields and (
            like := [n for n in row.fields if re.search("im(age|g)|photo|pic|file|path", n)]
        ):
            raise UserError(f"{row.where}: if '{like[0]}' names the images, call it 'image'; or else take it out")
        if not (picture := image if is_blank(row.fields.get("image")) else path.parent / _image(row)):
            raise UserError(f"{row.where}: this question names no image; give one with --image")
        with error_context(row.where):
            check_image_file(picture)
        questions.append((row.where, picture, text_of(row, "question")))
    if not questions:
        raise UserError(f"{path} holds no questions")
    return questions


def read_tagged(
    path: Path, name: str, tasks: Sequence[str], chosen: Collection[str], images: ImageFolder, reading: Reading
) -> list[Record]:
    """Questions that each name the `tasks` they combine. Those that need a task outside `chosen` are left out."""
    known = {task_key(task): task for task in tasks}
    file, records = OwnFile(path, name, reading), []
    first_use: dict[str, str] = {}
    for number, row in file.rows():
        tags = tags_of(row, "task" if "task" in row.fields else "tasks")
        for tag in tags:
            if task_key(tag) not in known:
                raise UserError(f"{row.where}: {unknown('task', tag, tasks)}")
        combines = tuple(sorted({known[task_key(tag)] for tag in tags}))
        if all(task in chosen for task in combines):
            record = replace(file.record(number, row, name), combines=combines)
            if earlier := first_use.get(record.id):
                raise UserError(f"{row.where}: the question id {record.id} is used already, in {earlier}. {ID_ADVICE}")
            first_use[record.id] = row.where
            images.first_use.setdefault(record.image, row.where)
            records.append(record)
    return records


def has_votes(records: Sequence[Record]) -> bool | None:
    """Ten answers are ten people's votes, and fewer are alternatives. `None` if the records are of both kinds."""
    kinds = {len(record.answers) >= VQA_ANSWERS for record in records}
    return None if len(kinds) > 1 else True in kinds


def with_normalized_votes(record: Record) -> Record:
    """As the first release stored them."""
    return replace(record, answers=tuple(map(normalize, record.answers)))


def _image(row: Row) -> str:
    text_of(row, "image")
    return row.fields["image"].strip().replace("\\", "/")  # not normalised: it must match the file's name
