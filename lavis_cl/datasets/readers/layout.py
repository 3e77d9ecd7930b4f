"""How a user's data departs from the plain layout, and its rows as if it did not."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from lavis_cl.config.roles import RECORDED
from lavis_cl.config.settings import InvalidSetting, one_of, require
from lavis_cl.datasets.readers.choices import FORMATS
from lavis_cl.datasets.readers.rows import Row, field_name, read_rows
from lavis_cl.datasets.readers.stored_tables import HubSplit, excel_rows, parquet_rows
from lavis_cl.errors import UserError, unknown

_FIELDS = ("id", "image", "question", "context", "answer", "answers", "choices", "task", "conversations")
_SAME = {
    "id": "question_id",
    "answer": "answers",
    "answers": "answer",
    "choices": "options",
    "conversations": "messages",
}


@dataclass
class Layout:
    fields: Annotated[dict[str, str], RECORDED] = field(default_factory=dict)  # our name -> the file's
    records_key: Annotated[str | None, RECORDED] = None  # of the list in a JSON file, or a workbook's sheet
    where: Annotated[dict[str, str], RECORDED] = field(default_factory=dict)  # only rows with these values are read
    image_name: Annotated[str | None, RECORDED] = None  # such as "{:0>12}.jpg", where the field holds a number
    optional_images: Annotated[bool, RECORDED] = False
    keep_line_breaks: Annotated[bool, RECORDED] = False  # conversations always keep theirs
    multiple_choice: Annotated[bool, RECORDED] = False
    answer_format: Annotated[str | None, RECORDED, one_of(*FORMATS)] = None
    instruction: Annotated[str | None, RECORDED] = None  # in place of the model's

    def __post_init__(self) -> None:
        for name in self.fields.keys() - set(_FIELDS):
            raise InvalidSetting(f"fields: {unknown('field', name, _FIELDS)}")
        require(self.multiple_choice or not self.answer_format, "answer_format needs multiple_choice=true")
        try:
            (self.image_name or "").format("1")
        except (ValueError, LookupError, AttributeError):
            raise InvalidSetting("image_name must have one place for the field, as in {}.jpg or {:0>12}.jpg") from None

    def rows(self, source: Path | HubSplit, encoding: str | None) -> Iterator[Row]:
        for row in self._raw_rows(source, encoding):
            named = [*self.fields.values(), *self.where]
            optional = [self.fields.get("context"), self.fields.get("image") if self.optional_images else None]
            for name in (name for name in named if field_name(name) not in row.fields and name not in optional):
                raise UserError(f"{row.where}: there is no field '{name}'; the fields here are {', '.join(row.fields)}")
            if all(str(row.fields[field_name(k)]).strip().casefold() == v.casefold() for k, v in self.where.items()):
                yield self._renamed(row) if self.fields else row

    def _renamed(self, row: Row) -> Row:
        """A field that is named takes the place of any that would be read instead."""
        replaced = {*map(field_name, self.fields.values()), *map(_SAME.get, self.fields)}
        kept = {name: value for name, value in row.fields.items() if name not in replaced}
        return Row(row.where, kept | {ours: row.fields.get(field_name(own)) for ours, own in self.fields.items()})

    def _raw_rows(self, source: Path | HubSplit, encoding: str | None) -> Iterator[Row]:
        needed = ["question"] if self.optional_images else ["image", "question"]
        columns = [field_name(self.fields.get(name, name)) for name in needed]
        if isinstance(source, HubSplit):
            return source.rows()
        if source.suffix.lower() == ".parquet":
            return parquet_rows(source)
        if source.suffix.lower() == ".xlsx":
            return excel_rows(source, columns, self.records_key)
        rows = read_rows(source, columns, encoding)
        return (
            (row for whole in rows for row in _under_key(source, whole, self.records_key)) if self.records_key else rows
        )


def _under_key(path: Path, whole: Row, key: str) -> Iterator[Row]:
    records: Any = whole.fields
    for name in key.split("."):
        records = records.get(field_name(name)) if isinstance(records, dict) else None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UserError(f"{whole.where}: '{key}' holds no list of records; the keys here are {', '.join(whole.fields)}")
    return (Row(f"{path}, record {number}", record) for number, record in enumerate(records, 1))
