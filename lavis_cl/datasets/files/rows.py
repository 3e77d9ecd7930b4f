"""One row of a user's file, and the values in it: a text, or a list of texts in one cell.

In `answers`, write `sofa|couch`, `sofa;couch` or `["sofa", "couch"]`. In `answer`, `sofa|couch` is refused, since it
could be one answer or two.
"""

import ast
import io
import json
import re
import tokenize
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import dropwhile
from typing import Any, NamedTuple

from lavis_cl.datasets.limits import check_text
from lavis_cl.datasets.records import USUAL_VOTES
from lavis_cl.errors import UserError
from lavis_cl.metrics.typography import tidy

HEADER_WITHIN = 20  # rows: a title may stand above the header
IsHeader = Callable[[Collection[str]], bool]  # is given the field names that a row's cells would be
IMAGE_FILE = re.compile(r"(?i).*\.(jpe?g|png|webp|gif|bmp|tiff?|hei[cf])\s*")
_NUMBER = re.compile(r"-?[\d.]+")
_SEPARATORS = (r"\|", r"(?<!&amp)(?<!&lt)(?<!&gt)(?<!&quot)(?<!&#39);", r"\n")  # HTML's semicolons part nothing
_UNCLEAR_SEPARATOR = re.compile("[,\uff0c\uff1b\uff5c\u3001]")  # the others are of Chinese and Japanese keyboards
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")  # such as Qwen's <|box_start|>, whose bars part nothing
_SHORT_LIST = re.compile(r"[^|;\n]{1,40}((\||;(?! ))[^|;\n]{1,40})+")


class Row(NamedTuple):
    where: str  # file and line
    fields: dict[str, Any]  # by `field_name`. Numbers are text, as they were typed.


class Unreadable(NamedTuple):
    """Stands for a cell that is not read, which matters only if its column is."""

    reason: str


def field_name(text: str) -> str:
    return "_".join(text.casefold().split())


def named_fields(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    fields = {field_name(name): value for name, value in pairs}
    if len(fields) < len(pairs):
        ((name, _),) = Counter(field_name(name) for name, _ in pairs).most_common(1)
        raise ValueError(f"the field '{name}' occurs twice")
    return fields


def row_of(where: str, pairs: Sequence[tuple[str, Any]]) -> Row:
    """The first columns may have no name, as the index that pandas writes, and are then left out."""
    for name, value in dropwhile(lambda pair: not pair[0].strip(), pairs):
        if not name.strip() and not is_blank(value):
            raise UserError(f"{where}: more cells than the header names; give each column a name")
    try:
        return Row(where, named_fields([(name, value) for name, value in pairs if name.strip()]))
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def is_blank(value: Any) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and value.strip() in ("", "[]"))


def task_key(name: str) -> str:
    """Equal for two spellings of one task."""
    return tidy(name).casefold()


def as_typed(text: str, what: str, keep_lines: bool = False) -> str:
    """One form for all the ways to type the same words. With `keep_lines`, each line also keeps its indentation."""
    check_text(text, what)
    if keep_lines:
        lines = (line[: len(line) - len(line.lstrip(" \t"))] + tidy(line) for line in text.splitlines())
        text = "\n".join(line.rstrip() for line in lines).strip()
    else:
        text = tidy(text)
    if not text:
        raise UserError(f"{what} is missing or empty")
    if re.search("[\0\ud800-\udfff]", text):
        raise UserError(f"{what} holds a character that is not text")
    return text


def text_in(row: Row, key: str, keep_lines: bool = False) -> str:
    return _text(row, key, row.fields.get(key), keep_lines)


def tags_in(row: Row, key: str) -> list[str]:
    value = row.fields.get(key)
    if isinstance(value, str) and not opens_list(value):
        separator = next((mark for mark in "+|;,\n" if mark in value), "+")
        value = [item for item in value.split(separator) if item.strip()]
    return [_text(row, key, item) for item in _list(row, key, value) or [None]]


def list_in(row: Row, key: str) -> list[str]:
    """Without the blank entries that pad it at its end."""
    value = row.fields[key]
    items = value.split("|") if isinstance(value, str) and not opens_list(value) else _list(row, key, value)
    while items and is_blank(items[-1]):
        items = items[:-1]
    return [_text(row, key, item) for item in items]


def answers_in(row: Row, keep_lines: bool) -> tuple[str, ...]:
    """From `answers`, or else `answer`. One of ten votes may be blank."""
    key = "answer" if is_blank(row.fields.get("answers")) else "answers"
    value = row.fields.get(key)
    if isinstance(value, str):
        value = _single_answer(row, value) if key == "answer" else _several_answers(row, value)
    elif key == "answer" and _may_be_coordinates(value):
        raise UserError(
            f"{row.where}: are the numbers in 'answer' one answer, such as a box, or several? Write one as text in "
            "quotes, or call the field 'answers'"
        )
    # VQA's own files wrap each answer in an object.
    items = [item.get("answer") if isinstance(item, dict) else item for item in _list(row, key, value) or [None]]
    blank = [item is None or (isinstance(item, str) and not item.strip()) for item in items]
    if all(blank):
        raise _missing(row, key)
    if any(blank) and len(items) < USUAL_VOTES:
        raise UserError(f"{row.where}: the list in '{key}' has a blank entry; take it out, or give ten votes")
    return tuple("" if empty else _text(row, key, item, keep_lines) for item, empty in zip(items, blank, strict=True))


def _may_be_coordinates(value: Any) -> bool:
    is_short_list = isinstance(value, list) and 1 < len(value) < USUAL_VOTES
    return is_short_list and all(isinstance(item, str) and _NUMBER.fullmatch(item) for item in value)


def _single_answer(row: Row, cell: str) -> list[Any]:
    """A list of bare numbers is one answer, such as a box's corners. So is a list of objects, as Qwen writes boxes."""
    if re.fullmatch(r"""(?s)\s*\[.*['"].*]\s*""", cell):
        items = list_in_cell(cell) or [cell]
        return [cell] if isinstance(items[0], dict) and "answer" not in items[0] else items
    if _SHORT_LIST.fullmatch(cell) and len(_parts(_SPECIAL_TOKEN.sub("", cell))) > 1:
        raise UserError(
            f"{row.where}: is {cell[:60]!r} one answer or several? The field for several is 'answers', where one can "
            'be written as ["a|b"]'
        )
    return [cell]


def _several_answers(row: Row, cell: str) -> list[Any]:
    if opens_list(cell):
        return _list(row, "answers", cell)
    parts = _parts(cell)
    if any(len(_parts(part.strip())) > 1 for part in parts):
        raise UserError(
            f'{row.where}: is {cell[:60]!r} parted by two kinds of separator? Use only |, or write ["a; b", "c"]'
        )
    if token := _SPECIAL_TOKEN.search(cell):
        raise UserError(f"""{row.where}: 'answers' holds {token[0][:40]}; put one in 'answer', or write ["a", "b"]""")
    if "|" not in cell and _UNCLEAR_SEPARATOR.search(cell):
        raise UserError(
            f"{row.where}: is {cell[:60]!r} one answer or several? Put one in 'answer', or part them with |"
        )
    given = [part for part in parts if part.strip()]
    # A few answers that a sheet padded to ten columns are no votes.
    has_blank_votes = len(parts) == USUAL_VOTES and len(given) > USUAL_VOTES / 2
    return parts if has_blank_votes else given


def _parts(cell: str) -> list[str]:
    """At the first kind of separator that it has."""
    return next((re.split(mark, cell) for mark in _SEPARATORS if re.search(mark, cell)), [cell])


def opens_list(cell: str) -> bool:
    return cell.lstrip().startswith("[")


def list_in_cell(cell: str) -> list[Any] | None:
    """As JSON, Python or NumPy write one. NumPy leaves out the commas, where Python's parser would join the texts."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell, object_pairs_hook=named_fields, parse_int=str, parse_float=str)
    with suppress(ValueError, SyntaxError, tokenize.TokenError):
        tokens = tokenize.generate_tokens(io.StringIO(cell.strip()).readline)
        first, *items, last = (token for token in tokens if token.string.strip() not in ("", ","))
        if (first.string, last.string) == ("[", "]"):
            return [item.string if item.type == tokenize.NUMBER else ast.literal_eval(item.string) for item in items]
    return None


def _list(row: Row, key: str, value: Any) -> list[Any]:
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    items = list_in_cell(value)
    if items is None:
        raise UserError(f"{row.where}: cannot read the list in '{key}'; write it as a|b")
    return items


def _missing(row: Row, key: str) -> UserError:
    return UserError(f"{row.where}: '{key}' is missing or empty; the fields here are {', '.join(row.fields)}")


def _text(row: Row, key: str, value: Any, keep_lines: bool = False) -> str:
    if isinstance(value, Unreadable):
        raise UserError(f"{row.where}: {value.reason}")
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise _missing(row, key)
    if not isinstance(value, str):
        nested = "a list" if isinstance(value, list) else "an object"  # which may be too deep to print
        found = nested if isinstance(value, list | dict) else str(value)[:60]
        raise UserError(f"{row.where}: '{key}' must be text, not {found}")
    return as_typed(value, f"{row.where}: '{key}'", keep_lines)
