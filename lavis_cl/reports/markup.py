"""A table, and how it is written as Markdown, LaTeX and CSV. Text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

_MOST_IN_A_COLUMN = 5


@dataclass(frozen=True)
class Spread:
    """A mean over runs, with their sample standard deviation if there are several."""

    mean: float
    sd: float | None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        """`None` unless every run has the figure: a mean over some of them would pass for one over all."""
        given = list(values)
        known = [value for value in given if value is not None]
        if not known or len(known) < len(given):
            return None
        return cls(fmean(known), stdev(known) if len(known) > 1 else None)


Cell = str | int | float | Spread | None


@dataclass
class Table:
    name: str  # of its files
    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    remarks: Sequence[str] = ()  # for the author, and no part of a paper's caption
    ranking: "Ranking | None" = None


@dataclass
class Ranking:
    """Of a table of methods, by the index of each column and row."""

    tasks: Sequence[int]
    metrics: Sequence[int]
    rivals: Sequence[int]  # the rows among which the best is marked
    on_request: Sequence[int] = ()  # metrics that are left out unless they are asked for


@dataclass(frozen=True)
class Best(Spread):
    """It is set in bold."""


def cell_text(cell: Cell) -> str:
    if isinstance(cell, Spread):
        return cell_text(cell.mean) + ("" if cell.sd is None else f" ± {cell.sd:.2f}")
    if isinstance(cell, float):
        return f"{round(cell, 2) + 0.0:.2f}"  # adding 0.0 turns -0.0 into 0.0
    return "-" if cell is None else str(cell)


def alignments(table: Table) -> list[str]:
    """Text goes to the left, and numbers to the right."""
    return ["l" if all(isinstance(row[n], str) for row in table.rows) else "r" for n in range(len(table.header))]


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|#~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def to_markdown(table: Table) -> str:
    cells: list[Sequence[Cell]] = [table.header, *table.rows]
    rows = [
        [f"**{cell_text(c)}**" if isinstance(c, Best) else _markdown_text(cell_text(c)) for c in row] for row in cells
    ]
    rows.insert(1, [":--" if side == "l" else "--:" for side in alignments(table)])
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return (
        f"## {_markdown_text(table.title)}\n\n{body}\n\n{_markdown_text(' '.join([table.caption, *table.remarks]))}\n"
    )


_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # right after a line's end, these would be taken as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "\n": " "}
    | {"↑": r"$\uparrow$", "↓": r"$\downarrow$"}
)


def _latex_cell(cell: Cell) -> str:
    if isinstance(cell, Best):
        return rf"\textbf{{{_latex_cell(Spread(cell.mean, cell.sd))}}}"
    if isinstance(cell, Spread):
        return _latex_cell(cell.mean) + ("" if cell.sd is None else rf"\textsubscript{{$\pm${cell.sd:.2f}}}")
    return cell_text(cell).replace("-", "$-$") if isinstance(cell, float) else cell_text(cell).translate(_LATEX)


def to_latex(table: Table) -> str:
    """A table with few columns takes one column of the page."""

    def line(row: Iterable[Cell]) -> str:
        return " & ".join(map(_latex_cell, row)) + r" \\"

    kind = "table" if len(table.header) <= _MOST_IN_A_COLUMN else "table*"
    return "\n".join(
        [
            "% Needs the packages booktabs and adjustbox.",
            *(f"% {' '.join(remark.split())}" for remark in table.remarks),
            rf"\begin{{{kind}}}[t]",
            r"\centering",
            rf"\caption{{{f'{table.title}. {table.caption}'.translate(_LATEX)}}}",
            rf"\label{{tab:{table.name}}}",
            r"\smallskip\small\setlength{\tabcolsep}{4pt}",
            r"\begin{adjustbox}{max width=\linewidth}",
            rf"\begin{{tabular}}{{{''.join(alignments(table))}}}",
            *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
            *(r"\end{tabular}", r"\end{adjustbox}", rf"\end{{{kind}}}", ""),
        ]
    )


def _csv_cell(cell: Cell) -> str:
    if isinstance(cell, str):  # a spreadsheet would run these as formulas
        return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
    return "" if cell is None else cell_text(cell.mean if isinstance(cell, Spread) else cell)


def to_csv(table: Table) -> str:
    """One number per cell. Standard deviations get columns of their own, at the end."""
    sds = [[cell.sd if isinstance(cell, Spread) else None for cell in row] for row in table.rows]
    spread = [column for column in range(len(table.header)) if any(row[column] is not None for row in sds)]
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_csv_cell, [*table.header, *(f"{table.header[column]} sd" for column in spread)]))
    for row, row_sds in zip(table.rows, sds, strict=True):
        writer.writerow(map(_csv_cell, [*row, *(row_sds[column] for column in spread)]))
    return file.getvalue()
