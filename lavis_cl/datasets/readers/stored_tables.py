"""Parquet files, Excel workbooks and Hugging Face data sets, as rows like those of a JSON file."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lavis_cl.datasets.readers.rows import HEADER_WITHIN, Row, field_name, named_fields
from lavis_cl.errors import UserError
from lavis_cl.extras import needing

SUFFIXES = (".parquet", ".xlsx")


def _plain(value: Any) -> Any:
    """With numbers as text. A column that has gaps often stores 3 as 3.0."""
    if type(value) in (int, float):
        return None if not math.isfinite(value) else str(int(value)) if value == int(value) else _decimal(value)
    if isinstance(value, dict):
        return {field_name(str(name)): _plain(item) for name, item in value.items()}
    return [*map(_plain, value)] if isinstance(value, list) else value


def _decimal(number: float) -> str:
    """A column in 32 bits holds 0.1 as 0.100000001."""
    return str(np.float32(number)) if abs(number) < 1e7 and float(np.float32(number)) == number else f"{number:.15g}"


def _row(where: str, pairs: Any) -> Row:
    try:
        return Row(where, named_fields([(str(name), _plain(value)) for name, value in pairs]))
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def _arrow_rows(source: str, schema: Any, batches: Iterable[Any]) -> Iterator[Row]:
    """Hugging Face stores a class as its number, and the classes' names in the schema."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    classes = {
        key: dict(enumerate(kind["names"]))
        for key, kind in described.items()
        if "names" in kind and kind.get("_type") == "ClassLabel"
    }
    for number, fields in enumerate((fields for batch in batches for fields in batch.to_pylist()), 1):
        named = {key: classes[key].get(fields[key]) for key in classes.keys() & fields.keys()}
        yield _row(f"{source}, row {number}", (fields | named).items())


def parquet_rows(path: Path) -> Iterator[Row]:
    with needing("tables", f"reading {path}"):
        from pyarrow import ArrowException, parquet
    try:
        file = parquet.ParquetFile(path)
        yield from _arrow_rows(str(path), file.schema_arrow, file.iter_batches(256))
    except (ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or is no Parquet file: {error}") from None


def excel_rows(path: Path, columns: Sequence[str], sheet: str | None) -> Iterator[Row]:
    """Of the one sheet whose header has these `columns`, unless `sheet` names it."""
    with needing("tables", f"reading {path}"):
        from openpyxl import load_workbook
    try:
        sheets = load_workbook(path, data_only=True).worksheets
    except Exception as error:  # a damaged archive fails in many ways
        raise UserError(f"{path} is damaged, or is no Excel workbook: {error}") from None
    headers = {
        page: cells
        for page in sheets
        if sheet in (None, page.title)
        for cells in reversed([*islice(page.iter_rows(), HEADER_WITHIN)])
        if set(columns) <= {field_name(str(cell.value)) for cell in cells}
    }
    if len(headers) != 1:
        found = f"{', '.join(page.title for page in headers)} all have one; records_key names the sheet to read"
        wanted = f"{path}: expected one sheet with a header that has the columns {' and '.join(columns)}"
        raise UserError(f"{wanted}, and {found}" if headers else wanted)
    ((page, header),) = headers.items()
    for cells in page.iter_rows(min_row=header[0].row + 1):
        pairs = [(name.value, _shown(cell)) for name, cell in zip(header, cells, strict=True) if name.value is not None]
        if any(str(value or "").strip() or value == 0 for _, value in pairs) and any(a != b for a, b in pairs):
            yield _row(f"{path}, row {cells[0].row}", pairs)


def _shown(cell: Any) -> Any:
    """A sheet stores 50% as 0.5, and 007 as 7. Dates and truth values are refused where text is needed."""
    if type(cell.value) not in (int, float):
        return cell.value
    if digits := re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format):
        padded = f"{cell.value:0{len(cell.number_format)}.{len(digits[2] or '')}f}"
        return padded if float(padded) == cell.value else cell.value
    return f"{100 * cell.value:.12g}%" if "%" in cell.number_format else cell.value


@dataclass(frozen=True)
class HubSplit:
    """One split of a Hugging Face data set."""

    dataset: str  # its name on the hub, or its folder
    config: str | None
    split: str

    def __str__(self) -> str:
        return f"{self.dataset} ({self.split})"

    def rows(self) -> Iterator[Row]:
        with needing("tables", f"reading {self.dataset}"):
            import datasets
        try:
            is_saved = Path(self.dataset, "dataset_dict.json").exists()
            splits = (
                datasets.load_from_disk(self.dataset) if is_saved else datasets.load_dataset(self.dataset, self.config)
            )
        except Exception as error:  # of the library, the hub's client or the files
            raise UserError(f"cannot load the data set {self.dataset}: {' '.join(str(error).split())[:300]}") from None
        if self.split not in splits:
            raise UserError(f"{self.dataset} has no split '{self.split}'; it has {', '.join(splits)}")
        table = splits[self.split]
        # As Arrow's tables, the images stay the bytes of their files.
        return _arrow_rows(str(self), table.features.arrow_schema, table.with_format("arrow").iter(256))
