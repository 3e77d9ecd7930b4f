"""The tables of one comparison."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from lavis_cl.metrics.predictions import error_of_mean, scores_by_id, standard_error
from lavis_cl.reports.comparison import Comparison, Entry, Variant
from lavis_cl.reports.markup import Cell, Spread, Table
from lavis_cl.reports.paired import paired

_METRICS = {"ap": "AP", "af": "AF", "faa": "FAA", "caa": "CAA", "ffm": "FFM", "bwt": "BWT", "gain": "Gain"}
ZERO_SHOT = "zero-shot"


def tables(comparison: Comparison) -> list[Table]:
    makers = (_main, _standard_errors, paired, compositional, _novel_composition, _experts, _parameters, _kept)
    return [table for make in makers if (table := make(comparison)).rows]


def _per_task(tasks: Sequence[str], rows: Sequence[Mapping[str, float]]) -> list[Cell]:
    """A cell for each task, and one for the mean over tasks."""
    means = (fmean(row[task] for task in tasks) for row in rows)
    return [*(Spread.of(row[task] for row in rows) for task in tasks), Spread.of(means)]


def _main(comparison: Comparison) -> Table:
    tasks, first = comparison.tasks, comparison.runs[0]
    *bare, mean = _per_task(tasks, [first.by_task(first.results.zero_shot)])
    rows: list[list[Cell]] = [
        [ZERO_SHOT, *bare, *(mean if key in ("ap", "faa") else None for key in _METRICS), None, None]
    ]
    for variant in comparison.variants:
        results = [run.results for run in variant.runs]
        final = _per_task(tasks, [run.by_task(run.results.matrix[-1]) for run in variant.runs])[:-1]
        metrics = [Spread.of(result.metrics[key] for result in results) for key in _METRICS]
        routing = Spread.of(result.router_accuracy for result in results)
        rows.append([variant.label, *final, *metrics, routing, len(results)])
    caption = " ".join([f"Accuracy in percent after the last task.{comparison.spread_note}", *comparison.notes])
    return Table("main", comparison.title, caption, ["Method", *tasks, *_METRICS.values(), "Routing", "Runs"], rows)


def _sampling_errors(tasks: Sequence[str], scores: Sequence[Mapping[str, Sequence[float]]]) -> list[Cell]:
    """Per task and for AP. Runs share their questions, so each question counts once, with its mean score."""
    errors = [standard_error([*map(fmean, zip(*(run[task] for run in scores), strict=True))]) for task in tasks]
    return [*errors, error_of_mean(errors)]


def _standard_errors(comparison: Comparison) -> Table:
    def scores(predictions: Mapping[str, Sequence[Any]]) -> dict[str, list[float]]:
        return {task: scores_by_id(lines) for task, lines in predictions.items()}

    tasks, bare = comparison.tasks, comparison.runs[0].zero_shot_predictions
    counts = [len(bare[task]) for task in tasks]
    rows: list[list[Cell]] = [[ZERO_SHOT, *_sampling_errors(tasks, [scores(bare)]), None]]
    for variant in comparison.variants:
        ap = Spread.of(run.results.metrics["ap"] for run in variant.runs)
        over_runs = ap.sd / math.sqrt(len(variant.runs)) if ap and ap.sd is not None else None
        errors = _sampling_errors(tasks, [scores(run.final_predictions) for run in variant.runs])
        rows.append([variant.label, *errors, over_runs])
    rows.append(["(questions)", *counts, sum(counts), None])
    caption = "In points, from the sample of questions. The last column is from the spread of the runs."
    return Table("standard_errors", "Standard errors", caption, ["Method", *tasks, "AP", "AP over runs"], rows)


def _compositional_figures(run: Entry) -> dict[tuple[str, ...], dict[str, Any]]:
    """By (test, scorer, checksum, combination), where an empty combination stands for the whole test."""
    return {
        (*test, " + ".join(part.get("tasks", ()))): part
        for test, figures in run.compositional.items()
        for part in (figures, *figures["combinations"])
    }


def compositional(comparison: Comparison) -> Table:
    """A row per test and combination, and a column per method."""
    by_variant = [[_compositional_figures(run) for run in variant.runs] for variant in comparison.variants]
    parts = {key: part for runs in by_variant for figures in runs for key, part in figures.items()}
    versions = Counter(name for name, _ in {(name, checksum) for name, _, checksum, _ in parts})
    rows: list[list[Cell]] = []
    for key, part in parts.items():
        name, scorer, checksum, combination = key
        label = (name if versions[name] == 1 else f"{name} [{checksum[:6]}]") + (combination and f": {combination}")
        cells = [Spread.of(figures.get(key, {}).get("accuracy") for figures in runs) for runs in by_variant]
        rows.append([label, part["questions"], scorer, Spread.of([part["zero_shot"]]), *cells])
        oracles = [Spread.of(figures.get(key, {}).get("oracle") for figures in runs) for runs in by_variant]
        if any(oracles):
            rows.append([f"{label}, any expert right", part["questions"], scorer, None, *oracles])
    header = ["Test", "Questions", "Scorer", ZERO_SHOT, *(variant.label for variant in comparison.variants)]
    caption = (
        f"Accuracy in percent after the last task, on questions that belong to no single task.{comparison.spread_note}"
    )
    return Table("compositional", "Compositional tests", caption, header, rows)


def _novel_composition(comparison: Comparison) -> Table:
    metrics = {"ap_reported": "AP", "af_reported": "AF", "ap": "AP, all", "af": "AF, all"}
    columns = [(kind, key) for kind in ("novel", "seen") for key in metrics]
    rows: list[list[Cell]] = []
    for variant in comparison.variants:
        tests = [test for run in variant.runs if (test := run.results.novel_composition)]
        if len(tests) == len(variant.runs):
            groups = " ".join(f"G{group}" for group in sorted({test["group"] for test in tests}))
            rows.append([variant.label, groups, *(Spread.of(t[kind][key] for t in tests) for kind, key in columns)])
    header = ["Method", "Held out", *(f"{kind} {metrics[key]}" for kind, key in columns)]
    caption = f"AP and AF over VQACL's six reported tasks, and over all tasks after the first.{comparison.spread_note}"
    return Table("novel_composition", "Novel compositions", caption, header, rows)


def _expert_rows(variant: Variant) -> Iterator[tuple[str, list[Mapping[str, float]]]]:
    scored = [(run, run.experts, run.oracle) for run in variant.runs if run.experts and run.oracle]
    if scored:
        yield "routed", [run.by_task(run.results.matrix[-1]) for run, _, _ in scored]
        yield "each task's own expert", [{task: experts[task][task] for task in best} for _, experts, best in scored]
        yield "last expert alone", [experts[run.order[-1]] for run, experts, _ in scored]
        yield "any expert right (oracle)", [best for _, _, best in scored]


def _experts(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [f"{variant.label}: {kind}", *_per_task(comparison.tasks, accuracies), len(accuracies)]
        for variant in comparison.variants
        for kind, accuracies in _expert_rows(variant)
    ]
    caption = (
        f"Accuracy in percent. The oracle takes the best answer of any expert to each question.{comparison.spread_note}"
    )
    return Table("experts", "Experts", caption, ["Answers from", *comparison.tasks, "AP", "Runs"], rows)


def _parameters(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = []
    for variant in comparison.variants:
        last = variant.runs[0].trained.training[-1]
        total, router = last.trainable_parameters, last.router_parameters
        rows.append([variant.label, total - router, router, total])
    caption = "The parameters that change while the last task is learned."
    return Table("parameters", "Trainable parameters", caption, ["Method", "Adapters", "Router", "Total"], rows)


def _kept(comparison: Comparison) -> Table:
    kinds = ("images", "questions", "answers", "statistics", "weights")
    rows: list[list[Cell]] = []
    for variant in comparison.variants:
        sizes = [run.trained.training[-1].kept_bytes for run in variant.runs]
        rows.append([variant.label, *(round(fmean(size[kind] for size in sizes)) for kind in kinds)])
    caption = "Bytes after the last task, as a mean over the runs. Weights are all adapters, teachers and routers."
    return Table("kept", "Kept of old data", caption, ["Method", *map(str.capitalize, kinds)], rows)
