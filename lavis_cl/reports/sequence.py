"""Puts an old run's tasks and those that `learn` added into one sequence, which the report takes as it takes a run."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

from lavis_cl.metrics.predictions import Prediction
from lavis_cl.metrics.scorers import PER_TASK
from lavis_cl.metrics.tally import CHECKPOINT, ZERO_SHOT, after_task, is_row
from lavis_cl.storage.results import Results, TrainingLog
from lavis_cl.storage.stored_run import StoredRun

R = TypeVar("R", bound=StoredRun)
SEQUENCE = "sequence"  # its folder, within the new run's


def whole(run: R) -> R:
    """The sequence that the run ends, if one was written, and otherwise the run."""
    joined = type(run)(run.path / SEQUENCE)
    return joined if joined.results_file.exists() else run


def join(
    new: StoredRun, old: StoredRun, logs: Sequence[TrainingLog], scored: Mapping[int, Sequence[StoredRun]]
) -> Results:
    """`scored` has the evaluations of the old tests, by how many of the new tasks had been learned. `logs` are those of
    the old tasks' training."""
    before, added = scored[0], new.results
    parts, split = [*(one.results for one in before), added], added.split
    tested = {task for part in parts for task in part.tasks}
    tasks = [*(task for run in added.continued_from for task in run.tasks if task in tested), *added.tasks]
    zero_shot = [p for run in (*before, new) for p in run.predictions(ZERO_SHOT)]

    rows: list[list[Prediction]] = _earlier_rows(whole(old), parts[:-1], tasks[: -len(added.tasks)])
    for learned, evaluations in sorted(scored.items()):
        own = new.predictions(after_task(learned)) if learned else []
        rows.append([p for one in evaluations for p in one.predictions(CHECKPOINT)] + own)
    counts = [len({p.task for p in row}) for row in rows]
    stages = {ZERO_SHOT: zero_shot} | {after_task(count): row for count, row in zip(counts, rows, strict=True)}

    scorers = {task: part.scorer_of(task) for part in parts for task in part.tasks}
    is_alike = len(set(scorers.values())) == 1
    note = f"{added.benchmark.note} The last {len(added.tasks)} of the tasks were added to a finished run."
    note += f" Its first {counts[0]} are scored from the end of that run on." * (counts[0] > 1)
    by_task = {task: log for log in (*logs, *added.training) for task in log.tasks}
    training = [
        by_task.get(tasks[end - 1], TrainingLog()).model_copy(
            update={"task": " + ".join(tasks[start:end]), "tasks": tasks[start:end]}
        )
        for start, end in pairwise([0, *counts])
    ]
    results = added.model_copy(
        update={
            "tasks": tasks,
            "scorer": added.scorer if is_alike else PER_TASK,
            "benchmark": added.benchmark.model_copy(update={"note": note, "task_scorers": {} if is_alike else scorers}),
            "data_sha256": added.data_sha256
            | {split: {t: sha for p in parts for t, sha in p.data_sha256[p.split].items()}},
            "training": training,
            "continued_from": [],
            "joined_from": added.continued_from[-1].sha256,
        }
    )
    return StoredRun(new.path / SEQUENCE).write_copy(results, stages, new)


def _earlier_rows(old: StoredRun, before: Sequence[Results], tasks: Sequence[str]) -> list[list[Prediction]]:
    """Those of the old run's own matrix, where it was scored on the very same questions."""
    results, checksums = old.read_results(), {t: sha for one in before for t, sha in one.data_sha256[one.split].items()}
    if not results or results.tasks != tasks or results.data_sha256[results.split] != checksums:
        return []
    if any(one.scorer_of(task) != results.scorer_of(task) for one in before for task in one.tasks):
        return []
    return [old.predictions(stage) for stage in results.stages if is_row(stage) and stage != after_task(len(tasks))]
