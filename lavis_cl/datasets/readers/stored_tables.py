"""Parquet files, Excel workbooks and Hugging Face data sets, as rows like those of a JSON file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from lavis_cl.datasets.readers.rows import HEADER_WITHIN, Row, field_name, named_fields
from lavis_cl.errors import UserError
from lavis_cl.extras import needing

SUFFIXES = (".parquet", ".xlsx")


def _plain(value: Any) -> Any:
    """With numbers as text. A column that has gaps often stores 3 as 3.0."""
    if type(value) in (int, float):
        return None if not math.isfinite(value) else str(int(value)) if value == int(value) else f"{value:.15g}"
    if isinstance(value, dict):
        return {field_name(str(name)): _plain(item) for name, item in value.items()}
    return [*map(_plain, value)] if isinstance(value, list) else value


def _row(where: str, pairs: Any) -> Row:
    try:
        return Row(where, named_fields([(str(name), _plain(value)) for name, value in pairs]))
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def parquet_rows(path: Path) -> Iterator[Row]:
    with needing("tables", f"reading {path}"):
        from pyarrow import ArrowException, parquet
    try:
        batches = parquet.ParquetFile(path).iter_batches(256)
        for number, fields in enumerate((fields for batch in batches for fields in batch.to_pylist()), 1):
            yield _row(f"{path}, row {number}", fields.items())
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
        if any(str(value or "").strip() or value == 0 for _, value in pairs):
            yield _row(f"{path}, row {cells[0].row}", pairs)


def _shown(cell: Any) -> Any:
    """A sheet stores a typed 50% as 0.5. Dates and truth values are refused where text is needed."""
    return f"{100 * cell.value:.12g}%" if type(cell.value) in (int, float) and "%" in cell.number_format else cell.value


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
        names = {
            key: dict(enumerate(kind.names))
            for key, kind in table.features.items()
            if isinstance(kind, datasets.ClassLabel)
        }
        batches = table.with_format("arrow").iter(256)  # which leaves the images as the bytes of their files
        for number, fields in enumerate((fields for batch in batches for fields in batch.to_pylist()), 1):
            fields |= {key: names[key].get(fields[key]) for key in names}
            yield _row(f"{self}, row {number}", fields.items())
