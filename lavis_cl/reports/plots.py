"""The three kinds of chart, drawn without pyplot, so that no display and no global state are involved."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from lavis_cl.reports.markup import Spread

_WIDE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei")
_MARKERS = "os^Dv<>PXh"
_MOST_LABELLED_CELLS = 20
Series = Mapping[str, Sequence[Spread | None]]


def style() -> AbstractContextManager[None]:
    """Figures must be made and saved under this. It keeps a `$` in a task's name from starting a formula."""
    installed = [name for name in _WIDE_FONTS if name in font_manager.get_font_names()]
    return rc_context(
        {
            "text.parse_math": False,
            "text.usetex": False,
            "font.family": ["DejaVu Sans", *installed],
            "font.size": 9,
            "pdf.fonttype": 42,  # publishers refuse the default, Type 3
        }
    )


def encode(figure: Figure, format: str) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        undated = {"CreationDate": None} if format == "pdf" else None
        figure.savefig(file, format=format, dpi=150, bbox_inches="tight", metadata=undated)
    return file.getvalue()


def _short(labels: Sequence[str]) -> list[str]:
    return [textwrap.fill(label, 36, max_lines=3, placeholder="…") for label in labels]


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """For several charts in one figure, each of this size in inches. A chart takes one as its `panel`."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def _axes(width: float, height: float, title: str, panel: Axes | None = None) -> tuple[Figure, Axes]:
    axes = panel or Figure(figsize=(width, height)).subplots()
    figure: Any = axes.figure
    axes.set_title(textwrap.fill(title, 64), fontsize=10, pad=10)
    return figure, axes


@dataclass
class Axis:
    title: str
    labels: Sequence[str]


def heat_map(
    title: str, values: ArrayLike, rows: Axis, columns: Axis, unit: str, signed: bool = False, panel: Axes | None = None
) -> Figure:
    """Percentages, or with `signed` differences between them. NaN leaves a cell empty."""
    cells = np.array(values, dtype=float)
    inches = min(0.55, 14 / max(cells.shape))
    figure, axes = _axes(inches * cells.shape[1] + 1.8, inches * cells.shape[0] + 0.9, title, panel)
    limit = max(1.0, np.nanmax(np.abs(cells)))
    colors, low, high = ("RdBu", -limit, limit) if signed else ("Blues", 0, max(100, limit))
    image = axes.imshow(cells, cmap=colors, vmin=low, vmax=high, aspect="auto")
    figure.colorbar(image, label=unit, pad=0.03)
    axes.set_xticks(range(cells.shape[1]), _short(columns.labels), rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(cells.shape[0]), _short(rows.labels))
    axes.set(xlabel=columns.title, ylabel=rows.title)
    for (row, column), value in np.ndenumerate(cells if max(cells.shape) <= _MOST_LABELLED_CELLS else []):
        if not np.isnan(value):
            text = f"{round(value, 1) + 0.0:{'+' if signed and round(value, 1) else ''}.1f}"
            is_dark = abs(value) > 0.58 * high
            axes.text(column, row, text, ha="center", va="center", fontsize=8, color="white" if is_dark else "black")
    return figure


def _numbers(values: Sequence[Spread | None]) -> tuple[np.ndarray, np.ndarray]:
    means = np.array([value.mean if value else np.nan for value in values])
    return means, np.array([value.sd if value and value.sd else np.nan for value in values])


def _color(index: int, label: str, reference: str | None) -> object:
    return "0.6" if label == reference else colormaps["tab20"]((2 * index + index // 10) % 20)


def _finish(axes: Axes, grid: str, legend: bool = True) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="x" if grid == "x" else "y", color="0.9")
    axes.set_axisbelow(True)
    if legend:
        handles, labels = axes.get_legend_handles_labels()
        axes.legend(handles, _short(labels), frameon=False, loc="upper left", bbox_to_anchor=(1.01, 1))


def lines(title: str, series: Series, x_title: str, y_title: str, reference: str | None = None) -> Figure:
    """Percentages at 1, 2, 3, ..., with a band of one standard deviation. The `reference` series is grey."""
    figure, axes = _axes(5, 3.2, title)
    for index, (label, values) in enumerate(series.items()):
        (means, sds), steps = _numbers(values), np.arange(1, len(values) + 1)
        color = _color(index, label, reference)
        axes.plot(steps, means, "--" if label == reference else f"{_MARKERS[index % 10]}-", color=color, label=label)
        axes.fill_between(steps, means - sds, means + sds, color=color, alpha=0.2, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel=x_title, ylabel=y_title, ylim=(-2, max(102, axes.get_ylim()[1])))
    _finish(axes, "y")
    return figure


def bars(
    title: str,
    groups: Sequence[str],
    series: Series,
    unit: str,
    reference: str | None = None,
    panel: Axes | None = None,
) -> Figure:
    """A labelled horizontal bar for each group and series, with whiskers of one standard deviation."""
    labels = _short(groups)
    rows = max(len(series), *(len(label.splitlines()) for label in labels))
    figure, axes = _axes(5, 0.7 + len(groups) * (0.12 + 0.17 * rows), title, panel)
    height = 0.8 / len(series)
    for index, (label, values) in enumerate(series.items()):
        (means, sds), places = _numbers(values), np.arange(len(groups)) - 0.4 + (index + 0.5) * height
        drawn = axes.barh(places, means, height, xerr=sds, color=_color(index, label, reference), label=label)
        axes.bar_label(drawn, fmt="{:.3g}", padding=3, fontsize=7)
    axes.set_yticks(range(len(groups)), labels)
    axes.set(xlabel=unit, ylim=(len(groups) - 0.5, -0.5))
    axes.set_xlim(min(0, axes.get_xlim()[0]), 1.1 * axes.get_xlim()[1])
    _finish(axes, "x", legend=len(series) > 1)
    return figure
