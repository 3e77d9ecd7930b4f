"""A user's CSV, JSON or JSON Lines file, as rows that know their line. Every value is text, or a list of them."""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bs4 import UnicodeDammit

from lavis_cl.datasets.readers.table_faults import TableFaults
from lavis_cl.errors import UserError

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")
_ENCODINGS = [
    "utf-8",
    "windows-1252",
]  # tried when there is no byte-order mark; the last is Excel's plain "CSV" in the West
HEADER_WITHIN = 20  # rows: a title may stand above the header
_VALUE_START = re.compile(r"[^\s,\ufeff]")
logger = logging.getLogger(__name__)


class Row(NamedTuple):
    where: str  # file and line
    fields: dict[str, Any]  # by lower-case name
    keeps_lines: bool = False  # whether line breaks in its texts count


def read_rows(path: Path, columns: Sequence[str], encoding: str | None = None) -> Iterator[Row]:
    """`columns` are names that a table's header must have."""
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"cannot read {path}; save it as CSV, JSON or JSON Lines, with the matching extension")
    text = read_text(path, encoding)
    return _json_rows(path, text) if "json" in path.suffix.lower() else _table_rows(path, text, columns)


def read_text(path: Path, encoding: str | None) -> str:
    if encoding:
        try:
            text = path.read_text(encoding)
        except (LookupError, UnicodeError) as error:
            raise UserError(f"cannot read {path} in the encoding '{encoding}': {error}") from None
    else:
        decoded = UnicodeDammit(path.read_bytes(), user_encodings=_ENCODINGS)
        text, used = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
        is_doubtful = decoded.contains_replacement_characters or not used.startswith("utf")
        if is_doubtful and (word := re.search(r"[^\s,;]{0,20}[^\0-\x7f][^\s,;]{0,20}", text)):
            logger.warning(
                "%s is not Unicode, and is read as %s. If %r is garbled, set the benchmark's key 'encoding', "
                "or ask's --encoding.",
                *(path, used, word[0]),
            )
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def field_name(text: str) -> str:
    return "_".join(text.casefold().split())


def named_fields(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    fields = {field_name(name): value for name, value in pairs}
    if len(fields) < len(pairs):
        ((name, _),) = Counter(field_name(name) for name, _ in pairs).most_common(1)
        raise ValueError(f"the field '{name}' occurs twice")
    return fields


def _json_rows(path: Path, text: str) -> Iterator[Row]:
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


def _table_rows(path: Path, text: str, columns: Sequence[str]) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    start, delimiter = _find_header(path, lines, columns)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # the fields we read have own limits
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"{path}, line {start + 1}"
    try:
        header = next(reader)
        header = header[: 1 + max(index for index, name in enumerate(header) if name.strip())]
        named_fields([(name, "") for name in header if name.strip()])
        faults = TableFaults([field_name(name) for name in header], delimiter)
        while True:
            first = start + reader.line_num
            where = f"{path}, line {first + 1}"
            if (cells := next(reader, None)) is None:
                break
            if any(map(str.strip, cells)) and cells[: len(header)] != header:
                faults.see(where, lines[first : start + reader.line_num], cells)
                cells += [""] * (len(header) - len(cells))
                if any(map(str.strip, cells[len(header) :])):
                    raise ValueError(f"more cells than the header names; put text that holds {delimiter!r} in quotes")
                # ="007" is how a sheet is told to keep leading zeros.
                values = (re.sub(r'^="(.*)"$', r"\1", cell) for cell in cells)
                yield Row(where, named_fields([pair for pair in zip(header, values, strict=False) if pair[0].strip()]))
    except csv.Error as error:
        raise UserError(f"{where}: a quotation mark is out of place ({error})") from None
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None
    for remark in faults.remarks():
        logger.warning("%s", remark)


def _find_header(path: Path, lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str]:
    """The header's index, and the delimiter that splits it into the expected names."""
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in ",;\t|":
            if set(columns) <= {field_name(cell.strip().strip('"')) for cell in line.split(delimiter)}:
                return index, delimiter
    raise UserError(f"{path}, line 1: expected a header with the columns {' and '.join(columns)}")
