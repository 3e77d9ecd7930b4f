"""Signs that a valid table was split into other cells than its author meant."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

_TEXTS = ("question", "answer", "answers")
_NEEDED = ("image", "task", "tasks", *_TEXTS)


class TableFaults:
    """Is shown the rows in turn, and keeps the first of each kind."""

    def __init__(self, names: Sequence[str], delimiter: str) -> None:
        self._names, self._delimiter = names, delimiter
        self._found: dict[str, str] = {}  # remark -> file and line
        self._widths: Counter[int] = Counter()
        self._first_of_width: dict[int, str] = {}

    def see(self, where: str, lines: Sequence[str], cells: Sequence[str]) -> None:
        """`lines` are those of the file that gave these `cells`."""
        width = min(len(cells), len(self._names))
        self._widths[width] += 1
        self._first_of_width.setdefault(width, where)
        if len(lines) > 1 and sum(line.count(self._delimiter) >= width - 1 for line in lines) > 1:
            remark = "a quoted cell runs on over lines that look like rows of their own. Is a quotation mark unclosed?"
            self._found.setdefault(remark, where)
        if self._is_cut("".join(lines), cells):
            self._found.setdefault(f"a text seems to be cut in two. {self._advice}", where)

    def remarks(self) -> list[str]:
        remarks = [f"{where}: {remark}" for remark, where in self._found.items()]
        if len(self._widths) > 1:
            (usual, _), *_, (rare, _) = self._widths.most_common()
            where, other = self._first_of_width[rare], self._first_of_width[usual]
            remarks.append(f"{where}: this row has {rare} cells, and {other} has {usual}. {self._advice}")
        return remarks

    @property
    def _advice(self) -> str:
        return f"Put text that holds {self._delimiter!r} in quotes."

    def _is_cut(self, line: str, cells: Sequence[str]) -> bool:
        """A cut moves the later cells along, which gives no error if the last column may be left out."""
        if self._names[-1] in _NEEDED:
            return False
        # In prose a space follows a comma, and between this row's other cells there is none.
        spaced = [cell.startswith(" ") for cell in re.sub(r'"[^"]*"', '""', line).split(self._delimiter)[1:]]
        for name, (cell, following), is_spaced in zip(self._names, pairwise(cells), spaced, strict=False):
            if name in _TEXTS and not cell.rstrip().endswith("?") and following.strip():
                ends_question = name == "question" and following.rstrip().endswith("?")
                if ends_question or (is_spaced and not all(spaced)):
                    return True
        return False
