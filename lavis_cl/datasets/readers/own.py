"""Users' own questions: the fields `image`, `question`, `answer` or `answers`, and `task` or `tasks`."""

import ast
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lavis_cl.datasets.images import ImageFolder, check_image_file
from lavis_cl.datasets.limits import check_record, check_text
from lavis_cl.datasets.readers.rows import Row, read_rows, read_text
from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError, located, unknown
from lavis_cl.metrics.answers import fewest_references, normalize

VQA_ANSWERS = 10
# Undoes a word processor's curly apostrophes and dashes, and drops marks that nobody sees.
_AS_TYPED = str.maketrans("\u2018\u2019\u2013\u2014", "''--", "\u200b\ufeff")


def read_labelled(
    path: Path, split: str, images: ImageFolder, encoding: str | None = None, task: str | None = None, folder: str = ""
) -> Iterator[tuple[str, Record]]:
    """(file and line, record) for questions that each name one task, or are all of `task`. Their images are in
    `folder` of `images`."""
    for row, record in _read(path, split, images, encoding, folder):
        if not task and "task" not in row.fields:
            raise UserError(f"{row.where}: 'task' is missing; add the field, or give --task or datasets.custom.task")
        own = _text(row, "task", row.fields.get("task")) if not task or _is_given(row, "task") else task
        if task and own.casefold() != task.casefold():
            raise UserError(f"{row.where}: this question is of the task '{own}', and all were said to be of '{task}'")
        yield row.where, replace(record, task=task or own)


def read_questions(path: Path, image: Path | None, encoding: str | None = None) -> list[tuple[Path, str]]:
    """(image, question), from a table or from text with one per line. `image` serves where a row names none."""
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    if path.suffix.lower() == ".txt":
        lines = enumerate(read_text(path, encoding).split("\n"), 1)
        rows: Iterable[Row] = (Row(f"{path}, line {n}", {"question": line}) for n, line in lines if line.strip())
    else:
        rows = read_rows(path, ("question",), encoding)
    pairs = []
    for row in rows:
        if "image" not in row.fields and (
            like := [n for n in row.fields if re.search("im(age|g)|photo|pic|file|path", n)]
        ):
            raise UserError(f"{row.where}: if '{like[0]}' names the images, call it 'image'; or else take it out")
        if not (picture := path.parent / _image(row) if _is_given(row, "image") else image):
            raise UserError(f"{row.where}: this question names no image; give one with --image")
        with located(row.where):
            check_image_file(picture)
        pairs.append((picture, _text(row, "question", row.fields.get("question"))))
    if not pairs:
        raise UserError(f"{path} holds no questions")
    return pairs


def as_typed(text: str, what: str) -> str:
    """One form for all the ways to type the same words."""
    check_text(text, what)
    text = " ".join(unicodedata.normalize("NFC", text).translate(_AS_TYPED).split())
    if not text:
        raise UserError(f"{what} is missing or empty")
    if re.search("[\0\ud800-\udfff]", text):
        raise UserError(f"{what} holds a character that is not text")
    return text


def read_tagged(
    path: Path, name: str, tasks: Sequence[str], images: ImageFolder, encoding: str | None = None
) -> list[Record]:
    """Questions that each name the tasks they combine."""
    known = {task.casefold(): task for task in tasks}
    records = []
    for row, record in _read(path, name, images, encoding):
        tags = _items(row, "task" if "task" in row.fields else "tasks", separators="+|;,\n")
        for tag in tags:
            if tag.casefold() not in known:
                raise UserError(f"{row.where}: {unknown('task', tag, tasks)}")
        records.append(replace(record, task=name, combines=tuple(sorted({known[tag.casefold()] for tag in tags}))))
    return records


def has_votes(records: Sequence[Record]) -> bool | None:
    """Ten answers are ten people's votes, and fewer are alternatives. `None` if the records are of both kinds."""
    kinds = {len(record.answers) >= VQA_ANSWERS for record in records}
    return kinds.pop() if len(kinds) == 1 else None


def for_scorer(record: Record, scorer: str) -> Record:
    """The VQA scorers count on references that are normalised already, as VQA v2's are."""
    return replace(record, answers=tuple(map(normalize, record.answers))) if fewest_references(scorer) > 1 else record


def _read(
    path: Path, id_prefix: str, images: ImageFolder, encoding: str | None, folder: str = ""
) -> Iterator[tuple[Row, Record]]:
    seen: dict[str, str] = {}
    for number, row in enumerate(read_rows(path, ("image", "question"), encoding), 1):
        key = next((key for key in ("question_id", "id") if _is_given(row, key)), None)
        id = _text(row, key, row.fields[key]) if key else f"{id_prefix}-{number}"
        if id in seen:
            raise UserError(f"{row.where}: the question id {id} is used already, in {seen[id]}")
        seen[id] = row.where
        question = _text(row, "question", row.fields.get("question"))
        image = posixpath.join(folder, _image(row))
        images.first_use.setdefault(image, row.where)
        record = Record(id, image, question, _answers(row), task="")
        check_record(record, row.where)
        yield row, record
    if not seen:
        raise UserError(f"{path} holds no questions")


def _image(row: Row) -> str:
    _text(row, "image", row.fields.get("image"))
    return row.fields["image"].strip().replace("\\", "/")  # not normalised: it must match the file's name


def _is_given(row: Row, key: str) -> bool:
    return row.fields.get(key) is not None and bool(str(row.fields[key]).strip())


def _answers(row: Row) -> tuple[str, ...]:
    if not _is_given(row, "answers"):
        value = row.fields.get("answer")
        is_list = isinstance(value, list) or re.fullmatch(r"""(?s)\s*\[\s*['"].*['"]\s*]\s*""", str(value))
        return _items(row, "answer") if is_list else (_text(row, "answer", value),)
    value = row.fields["answers"]
    if isinstance(value, str) and re.fullmatch(r"[^\[|;\n]*,(?!\d{3}\b)[^|;\n]*", value):
        raise UserError(f"{row.where}: is {value!r} one answer or several? Put one in 'answer', or part them with |")
    return _items(row, "answers", separators="|;\n")


def _items(row: Row, key: str, separators: str = "|") -> tuple[str, ...]:
    """A JSON list, or a cell that holds a list or separated items."""
    value = row.fields.get(key)
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _list_in_cell(row, key, value.strip())
    elif isinstance(value, str):
        separator = next((mark for mark in separators if mark in value), separators[0])
        value = [item for item in value.split(separator) if item.strip()]
    if not isinstance(value, list) or not value:
        return (_text(row, key, value or None),)
    # VQA's own files wrap each answer in an object.
    return tuple(_text(row, key, item.get("answer") if isinstance(item, dict) else item) for item in value)


def _list_in_cell(row: Row, key: str, cell: str) -> Any:
    with suppress(ValueError):
        return json.loads(cell, parse_int=str, parse_float=str)
    cell = re.sub(r"""(['"])\s+(['"])""", r"\1, \2", cell)  # NumPy leaves the commas out
    with suppress(ValueError, SyntaxError, TypeError):
        return [str(item) if type(item) is int else item for item in ast.literal_eval(cell)]  # as pandas writes it
    raise UserError(f"{row.where}: cannot read the list in '{key}'; write it as a|b")


def _text(row: Row, key: str, value: Any) -> str:
    if value is not None and not isinstance(value, str):
        raise UserError(f"{row.where}: '{key}' must be text in quotes, not {json.dumps(value, default=str)[:60]}")
    if not value or not value.strip():
        raise UserError(f"{row.where}: '{key}' is missing or empty; the fields here are {', '.join(row.fields)}")
    return as_typed(value, f"{row.where}: '{key}'")
