"""Results as plain-text tables."""

from collections.abc import Sequence
from typing import Any


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligns the first column to the left and the others to the right. Rows may be short."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(len(row[i]) for row in cells if i < len(row)) for i in range(max(map(len, cells)))]
    lines = ("  ".join(c.rjust(widths[i]) if i else c.ljust(widths[i]) for i, c in enumerate(row)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def _with_mean(label: str, values: Sequence[float], columns: int) -> list[object]:
    return [label, *values, *[""] * (columns - len(values)), sum(values) / len(values)]


def format_counts(counts: dict[str, dict[str, int]]) -> str:
    """Questions per task (rows) and split (columns)."""
    tasks = dict.fromkeys(task for by_task in counts.values() for task in by_task)
    return table([["task", *counts], *([task, *(by_task.get(task) for by_task in counts.values())] for task in tasks)])


def format_results(results: dict[str, Any]) -> str:
    """The accuracy matrix of a run, or the single row of an evaluation, with its metrics."""
    tasks = results["tasks"]
    rows = [("zero-shot", results["zero_shot"])]
    if "matrix" in results:
        rows += [(f"after {task}", row) for task, row in zip(tasks, results["matrix"], strict=False)]
        routing = results["routing"][-1] if results["routing"] else None
    else:
        rows.append(("checkpoint", results["accuracy"]))
        routing = results["routing"]
    rows += [("shuffled images", results["shuffled_images"]), ("routed right", routing)]

    backbone, benchmark = results["backbone"], results["benchmark"]
    lines = [
        f"{results['method']['name']} on {backbone['arch']} ({backbone['model_type']}), "
        f"{benchmark['name']} {results['split']} split, accuracy in percent",
        benchmark["note"],
        table([["", *tasks, "mean"], *(_with_mean(label, row, len(tasks)) for label, row in rows if row)]),
        "  ".join(f"{name.upper()} {_cell(value)}" for name, value in results["metrics"].items()),
    ]
    if composed := results["compositional"]:
        lines.append(f"Compositional: {_cell(composed['accuracy'])}, zero-shot {_cell(composed['zero_shot'])}")
    return "\n".join(lines)
