"""CSV, JSON and JSON Lines, as rows that know their line.

A table may be delimited by commas, semicolons, tabs or bars, and may have a title above its header. Every value is
read as text, so `None` and `007` stay as they were typed. A table that shows signs of an unclosed quotation mark, or
of a comma outside quotes, is refused.

The library chardet recognises Unicode and the code pages that Excel saves. For a code page, a warning shows a sample
of the text. UTF-8 with a stray byte is refused.
"""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from pathlib import Path

import chardet

from lavis_cl.datasets.files.rows import (
    HEADER_WITHIN,
    IMAGE_FILE,
    IsHeader,
    Row,
    Unreadable,
    field_name,
    named_fields,
    row_of,
)
from lavis_cl.errors import UserError

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")
_SAVED_BY_EXCEL = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "gb18030", "big5", "mac-roman"),
    *(f"cp{number}" for number in (874, 932, 949, 1250, 1251, 1252, 1253, 1254, 1255, 1256, 1257)),
]
_SET_ENCODING = "save it as UTF-8, or set the data's key 'encoding' (for ask, --encoding)"
_VALUE_START = re.compile(r"[^\s,\ufeff]")
_SHEET_ERRORS = ("#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!")
_TEXTS = ("question", "answer", "answers")
logger = logging.getLogger(__name__)


def read_text(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    used = encoding or str(chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_SAVED_BY_EXCEL)["encoding"])
    try:
        text = data.decode(used)
    except (LookupError, UnicodeError) as error:
        raise UserError(f"cannot read {path} in the encoding '{used}' ({error}); {_SET_ENCODING}") from None
    if not encoding and not used.lower().startswith(("utf", "ascii")):
        _refuse_broken_utf_8(path, data)
        example = re.findall(r"[^\s,;]{0,20}[^\0-\x7f][^\s,;]{0,20}", text)[:1]
        logger.warning(
            "%s is not Unicode, and is read as %s. If %s is garbled, %s.", path, used, example, _SET_ENCODING
        )
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _refuse_broken_utf_8(path: Path, data: bytes) -> None:
    """One stray byte rules UTF-8 out, and any other encoding would garble the rest."""
    text = data.decode("utf-8", "replace")
    stray = text.count("\ufffd")
    if 0 < 2 * stray <= len(text) - len(text.encode("ascii", "ignore")):
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise UserError(
            f"{path}, line {line}: a byte here is not UTF-8, as the rest is; correct it, or {_SET_ENCODING}"
        )


def json_rows(path: Path, text: str) -> Iterator[Row]:
    """One list of objects, or objects one after another. Numbers stay as they were typed."""
    decoder = json.JSONDecoder(
        object_pairs_hook=named_fields, parse_int=str, parse_float=str, parse_constant=lambda _: None
    )
    position, counted, line = 0, 0, 1
    if text.lstrip().startswith("["):
        position, text = text.index("[") + 1, text.rstrip()
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise UserError(f"{path}, line {last}: the list does not end here with ]; is the file cut off?")
        text = text[:-1]
    while next_value := _VALUE_START.search(text, position):
        position = next_value.start()
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: {error}") from None
        if not isinstance(value, dict):
            raise UserError(f"{path}, line {line}: a record must be a JSON object")
        yield Row(f"{path}, line {line}", value)


def csv_rows(path: Path, text: str, is_header: IsHeader) -> Iterator[Row]:
    """A table can be valid, and still have other cells than its author meant. One that shows signs of it is refused."""
    lines = io.StringIO(text).readlines()
    start, delimiter = _find_header(path, lines, is_header)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # the fields we read have own limits
    parsed = _parsed(path, lines, start, delimiter)
    where, _, header = next(parsed)
    header = header[: 1 + max(index for index, name in enumerate(header) if name.strip())]
    row_of(where, [(name, "") for name in header])
    names, advice = [field_name(name) for name in header], f"put text that holds {delimiter!r} in quotes"
    widths, first_of_width = Counter[int](), dict[int, str]()
    for where, own_lines, cells in parsed:
        if not any(map(str.strip, cells)) or cells[: len(header)] == header:
            continue
        if any(map(str.strip, cells[len(header) :])):
            raise UserError(f"{where}: more cells than the header names; {advice}")
        if any(_looks_like_row(line, names, delimiter) for line in own_lines[1:]):
            raise UserError(f"{where}: a quoted cell runs on over other rows; close its quotation mark")
        if _is_cut("".join(own_lines), cells, names, delimiter):
            raise UserError(f"{where}: a text seems to be cut in two; {advice}")
        width = min(len(cells), len(header))
        widths[width] += 1
        first_of_width.setdefault(width, where)
        values = map(_value, cells[: len(header)])
        yield row_of(where, list(zip_longest(header, values, fillvalue="")))
    if widths and widths[max(widths)] < max(widths.values()):
        raise UserError(
            f"{first_of_width[max(widths)]}: this row has {max(widths)} cells, and most have fewer; {advice}, and end "
            "the rows that have empty cells with their delimiters"
        )


def _value(cell: str) -> str | Unreadable:
    """`="007"` is how a sheet is told to keep leading zeros."""
    if cell in _SHEET_ERRORS:
        return Unreadable(f'a cell holds the error {cell} of a spreadsheet; correct it, or write ="{cell}"')
    return re.sub(r'^="(.*)"$', r"\1", cell)


def _parsed(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """For each row: where it is, the lines that it takes, and its cells."""
    reader, first = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True), start
    try:
        for cells in reader:
            yield f"{path}, line {first + 1}", lines[first : start + reader.line_num], cells
            first = start + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {first + 1}: a quotation mark is out of place ({error})") from None


def _find_header(path: Path, lines: Sequence[str], is_header: IsHeader) -> tuple[int, str]:
    """The header's index, and the delimiter that splits it into the expected names."""
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            if is_header({field_name(cell.strip().strip('"')) for cell in line.split(delimiter)}):
                return index, delimiter
    raise UserError(f"{path}, line 1: expected a header with the columns image, question and answer")


def _looks_like_row(line: str, names: Sequence[str], delimiter: str) -> bool:
    cells = line.split(delimiter)
    if "image" not in names or len(cells) < len(names):
        return False
    return bool(IMAGE_FILE.fullmatch(cells[names.index("image")]))


def _is_cut(line: str, cells: Sequence[str], names: Sequence[str], delimiter: str) -> bool:
    """A cut moves the later cells along, which gives no other sign if the last column may be left out."""
    if names[-1] in ("image", "task", "tasks", *_TEXTS) or '"' in line:
        return False
    # In prose a space follows a comma, and between this row's other cells there is none.
    spaced = [cell.startswith(" ") for cell in line.split(delimiter)[1:]]
    pairs = zip(names, pairwise(cells), spaced, strict=False)
    return not all(spaced) and any(
        name in _TEXTS and is_spaced and following.strip() and not cell.rstrip().endswith("?")
        for name, (cell, following), is_spaced in pairs
    )
