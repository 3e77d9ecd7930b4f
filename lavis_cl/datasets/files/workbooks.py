"""An Excel workbook as rows. A cell is read as the sheet shows it.

So `50%` stays `50%`. A date, or an error such as `#N/A`, is refused.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from lavis_cl.datasets.files.rows import HEADER_WITHIN, IsHeader, Row, Unreadable, field_name, row_of
from lavis_cl.errors import UserError
from lavis_cl.extras import needing

Cells = dict[int, dict[int, Any]]  # those that hold something, by row and column
# A number format, such as `"$"#,##0.00`: digits, with text before and after them. `_x` and `*x` only leave space.
_TEXT = r"""(?:"[^"]*"|\\.|[_*].|\[[^]]*]|[^\w#?@.,/"\\[])*"""
_FORMAT = re.compile(rf"(?P<before>{_TEXT})(?P<whole>[#,]*[0,]*[#0])(?:\.(?P<places>0+#*|#+))?(?P<after>{_TEXT})")


def workbook_rows(path: Path, is_header: IsHeader, sheet: str | None) -> Iterator[Row]:
    """Of the one sheet that has a header, unless `sheet` names it."""
    with needing("tables", f"reading {path}"):
        from openpyxl import load_workbook
    try:
        pages = load_workbook(path, data_only=True).worksheets
    except Exception as error:  # a damaged archive fails in many ways
        raise UserError(f"{path} is damaged, or is no Excel workbook: {error}") from None
    filled = {page.title: _filled_cells(page) for page in pages if sheet in (None, page.title)}
    headers = {title: _header_row(cells, is_header) for title, cells in filled.items()}
    titles = [title for title, number in headers.items() if number]
    if len(titles) != 1:
        found = f", and {', '.join(titles)} all have one; records_key names the sheet to read" if titles else ""
        raise UserError(f"{path}: expected one sheet with a header that has the columns image and question{found}")
    cells, first = filled[titles[0]], headers[titles[0]]
    header = {column: str(cell.value) for column, cell in sorted(cells[first].items())}
    for number in sorted(number for number in cells if number > first):
        where, values = f"{path}, row {number}", {column: _shown(cell) for column, cell in cells[number].items()}
        if any(column > min(header) for column in values.keys() - header.keys()):
            raise UserError(f"{where}: more cells than the header names; give each column a name")
        if values != header:
            yield row_of(where, [(name, values.get(column)) for column, name in header.items()])


def _filled_cells(page: Any) -> Cells:
    """openpyxl's own ways through a sheet make every cell up to the last that was ever coloured."""
    cells: Cells = defaultdict(dict)
    for (row, column), cell in page._cells.items():
        if cell.value is not None and str(cell.value).strip():
            cells[row][column] = cell
    for merged in page.merged_cells.ranges:  # its value belongs to each row that it spans
        rows = [row for row in range(merged.min_row, merged.max_row + 1) if row in cells]
        if merged.min_col in cells.get(merged.min_row, ()):
            for row in rows:
                cells[row][merged.min_col] = cells[merged.min_row][merged.min_col]
    return dict(cells)


def _header_row(cells: Cells, is_header: IsHeader) -> int:
    """0 if there is none."""
    for number in sorted(cells)[:HEADER_WITHIN]:
        if is_header({field_name(str(cell.value)) for cell in cells[number].values()}):
            return number
    return 0


def _shown(cell: Any) -> str | bool | Unreadable:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        return Unreadable(f"the cell {cell.coordinate} shows the error {cell.value}")
    if cell.is_date:
        return Unreadable(f"the cell {cell.coordinate} holds a date or time; format it as text, and type it again")
    if isinstance(cell.value, str):
        return unescape(cell.value)
    if isinstance(cell.value, bool):
        return cell.value
    return _formatted(cell.value, cell.number_format) or Unreadable(
        f"the cell {cell.coordinate} has the number format {cell.number_format}; format it as text, and type it again"
    )


def _formatted(number: float, number_format: str) -> str | None:
    """A sheet stores 50% as 0.5, and 007 as 7. `None` for a format that is not understood."""
    if number_format in ("General", "@"):
        return f"{number:.15g}"
    if re.fullmatch(r"# \?+/\?+", number_format) and number > 0:
        units, part = divmod(Fraction(number).limit_denominator(10 ** (number_format.count("?") // 2) - 1), 1)
        return " ".join(str(value) for value in (units, part) if value)
    sections = number_format.split(";")  # for numbers above, below and at zero
    section = 0 if number > 0 else 1 if number < 0 else 2
    has_own = section < len(sections)
    parts = _FORMAT.fullmatch(sections[section if has_own else 0])
    if not parts or re.search(r"\[[<>=]", number_format):
        return None
    value = Decimal(f"{abs(number):.15g}") * (100 if "%" in re.sub(r'"[^"]*"|\\.', "", parts[0]) else 1)
    places = parts["places"] or ""
    rounded = value.quantize(Decimal(10) ** -len(places), ROUND_HALF_UP)
    whole, _, fraction = format(rounded, ",f" if "," in parts["whole"] else "f").partition(".")
    fraction = fraction.rstrip("0").ljust(places.count("0"), "0")
    digits = whole.zfill(parts["whole"].count("0")) + (f".{fraction}" if fraction else "")
    sign = "-" if number < 0 and not has_own else ""
    return sign + _literal(parts["before"]) + digits + _literal(parts["after"])


def _literal(text: str) -> str:
    """What the text of a format shows. `[$€-407]` is a currency, and `[Red]` a colour."""
    pieces = re.findall(r'"([^"]*)"|\\(.)|[_*].|\[(?:\$([^]-]*))?[^]]*]|(.)', text)
    return "".join(part for piece in pieces for part in piece)
