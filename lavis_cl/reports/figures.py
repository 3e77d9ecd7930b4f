"""The figures of one comparison. Heat maps average over seeds, and are drawn for each task order apart."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lavis_cl.metrics.answers import cleaner
from lavis_cl.reports import plots
from lavis_cl.reports.comparison import Comparison, grouped
from lavis_cl.reports.curves import curves
from lavis_cl.reports.entry import Entry
from lavis_cl.reports.markup import Spread
from lavis_cl.reports.plots import ACCURACY, POINTS, Axis, Chart
from lavis_cl.reports.tables import ZERO_SHOT, compositional

_MOST_BAR_GROUPS = 30


class _Repeats(NamedTuple):
    """One variant's runs in one task order."""

    key: str
    label: str
    runs: list[Entry]

    @property
    def tasks(self) -> list[str]:
        return [task for task in self.runs[0].order if task in self.runs[0].results.tasks]

    def chart(self, name: str, caption: str, figure: Figure) -> Chart:
        return Chart(f"{name} {self.key}", f"{self.label}. {caption}", figure)


def charts(comparison: Comparison) -> Iterator[Chart]:
    names = {
        order: f", order {name}" * (len(comparison.order_names) > 1) for order, name in comparison.order_names.items()
    }
    all_repeats = [
        _Repeats(variant.key + names[order], variant.label + names[order], runs)
        for variant in comparison.variants
        for order, runs in grouped(variant.runs, lambda run: run.order).items()
    ]
    yield from curves(comparison)
    for draw in (_accuracy, _dependency, _router):
        for repeats in all_repeats:
            yield from draw(repeats)
    yield from _compositional(comparison)
    yield answer_overlap(comparison)
    with_experts = [one._replace(runs=scored) for one in all_repeats if (scored := [r for r in one.runs if r.experts])]
    for repeats in with_experts:
        yield from _experts(repeats)
    for pair in comparison.fusion_pairs():
        fused, plain = ([one for one in with_experts if one.runs[0] in variant.runs] for variant in pair)
        for first, second in product(fused, plain):
            if first.runs[0].order == second.runs[0].order:
                yield from _fusion(first, second)
    yield _parameters(comparison)


def _zero_shot(run: Entry, tasks: Sequence[str]) -> list[float]:
    return [run.by_task(run.results.zero_shot)[task] for task in tasks]


def _accuracy(repeats: _Repeats) -> Iterator[Chart]:
    if runs := [run for run in repeats.runs if run.is_sequence]:
        tasks = repeats.tasks
        matrices = (run.results.full_matrix or run.results.matrix for run in runs)
        padded = [[row + [np.nan] * (len(tasks) - len(row)) for row in matrix] for matrix in matrices]
        values = [_zero_shot(runs[0], tasks), *np.mean(padded, axis=0)]
        rows, columns = (
            Axis("after learning", ["(nothing)", *(log.task for log in runs[0].trained.training)]),
            Axis("tested on", tasks),
        )
        figure = plots.heat_map(values, rows, columns, ACCURACY)
        yield repeats.chart(
            "accuracy", "The accuracy after each task. A column that fades downward is a task being forgotten.", figure
        )


def _dependency(repeats: _Repeats) -> Iterator[Chart]:
    if matrices := [matrix for run in repeats.runs if run.is_sequence and (matrix := run.results.full_matrix)]:
        steps = np.diff([_zero_shot(repeats.runs[0], repeats.tasks), *np.mean(matrices, axis=0)], axis=0)
        rows, columns = Axis("learning", repeats.tasks), Axis("tested on", repeats.tasks)
        figure = plots.heat_map(steps, rows, columns, POINTS, True)
        caption = "Each task's accuracy after learning a task, minus that before. The formula is our own."
        yield repeats.chart("dependency", caption, figure)


def _router(repeats: _Repeats) -> Iterator[Chart]:
    if repeats.runs[0].results.router_accuracy is not None:
        experts = [*repeats.runs[0].order, *([None] if repeats.runs[0].results.declined else [])]
        counts = [Counter(p.expert for run in repeats.runs for p in run.final_predictions[t]) for t in repeats.tasks]
        values = [[100 * count[expert] / count.total() for expert in experts] for count in counts]
        rows, columns = (
            Axis("questions of", repeats.tasks),
            Axis("sent to the expert of", [name or "(declined)" for name in experts]),
        )
        figure = plots.heat_map(values, rows, columns, "questions (%)")
        yield repeats.chart("router", "The router's confusion matrix after the last task.", figure)


def _compositional(comparison: Comparison) -> Iterator[Chart]:
    table = compositional(comparison)
    if rows := table.rows[:_MOST_BAR_GROUPS]:
        series = {
            table.header[column]: [cell if isinstance(cell := row[column], Spread) else None for row in rows]
            for column in (*range(4, len(table.header)), 3)
        }
        groups = [f"{row[0]} ({row[1]})" for row in rows]
        figure = plots.bars(groups, series, ACCURACY, reference=ZERO_SHOT)
        yield Chart(
            "compositional",
            "Compositional accuracy after the last task. The number of questions is in brackets.",
            figure,
        )


def answer_overlap(comparison: Comparison, panel: Axes | None = None) -> Chart:
    tasks, run = comparison.tasks, comparison.runs[0]
    clean = cleaner(run.results.scorer)
    answers = [
        [
            clean(max(p.references, key=lambda r: (bool(r.strip()), p.references.count(r))))
            for p in run.final_predictions[t]
        ]
        for t in tasks
    ]
    values = [[100 * fmean(answer in other for answer in own) for other in map(set, answers)] for own in answers]
    rows, columns = Axis("questions of", tasks), Axis("whose answer also occurs in", tasks)
    caption = (
        "The overlap of answers, counted on the scored questions, by their most frequent reference. "
        "Where tasks share answers, a model that "
        "has forgotten one task still scores on it with another's answers."
    )
    return Chart("answer_overlap", caption, plots.heat_map(values, rows, columns, "questions (%)", panel=panel))


def _expert_matrix(runs: Sequence[Entry], tasks: Sequence[str]) -> np.ndarray:
    return np.mean([[[row[task] for task in tasks] for row in (run.experts or {}).values()] for run in runs], axis=0)


def _experts(repeats: _Repeats) -> Iterator[Chart]:
    tasks, order = repeats.tasks, repeats.runs[0].order
    matrix, tested = _expert_matrix(repeats.runs, tasks), Axis("tested on", tasks)
    figure = plots.heat_map(matrix, Axis("expert of", order), tested, ACCURACY)
    yield repeats.chart("experts", "Each expert answers all questions, with the router switched off.", figure)

    steps = np.diff([_zero_shot(repeats.runs[0], tasks), *matrix], axis=0)
    figure = plots.heat_map(steps, Axis("learning", order), tested, POINTS, True)
    caption = (
        "What learning one task does to each task: an expert's accuracy minus that of the expert before it, or of the "
        "bare backbone for the first. The formula is our own."
    )
    yield repeats.chart("transfer", caption, figure)


def _fusion(fused: _Repeats, plain: _Repeats) -> Iterator[Chart]:
    """For two variants in one order that differ in fusion alone."""
    first, tasks = fused.runs[0], fused.tasks
    with_fusion, without = _expert_matrix(fused.runs, tasks), _expert_matrix(plain.runs, tasks)
    rows, columns = Axis("expert of", first.order), Axis("tested on", tasks)
    figure = plots.heat_map(with_fusion - without, rows, columns, POINTS, True)
    yield fused.chart("fusion", "Each expert's accuracy with fusion, minus its accuracy without.", figure)

    series = {
        label: [Spread.of((run.experts or {})[run.order[-1]][task] for run in repeats.runs) for task in tasks]
        for label, repeats in (("with fusion", fused), ("without fusion", plain))
    }
    figure = plots.bars(tasks, series, ACCURACY)
    yield fused.chart(
        "last_expert", "The last expert alone. Fusion is meant to carry earlier skills into later experts.", figure
    )


def _parameters(comparison: Comparison) -> Chart:
    labels = [variant.label for variant in comparison.variants]
    counts = [variant.runs[0].trained.training[-1].trainable_parameters for variant in comparison.variants]
    figure = plots.bars(labels, {"": [Spread(n / 1e6, None) for n in counts]}, "millions")
    return Chart(
        "parameters", "Trainable parameters while the last task is learned, with the router if there is one.", figure
    )
