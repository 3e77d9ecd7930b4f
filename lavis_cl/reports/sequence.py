"""Puts a model's tasks into one sequence, however many steps taught it them. The report takes that as it takes a run.

Each row of the matrix adds tasks. So a task whose data was changed moves to the end, as it does in the model, and a
task that was forgotten is taken out of every row.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeVar

from lavis_cl.config.roles import BINDING, SCORING
from lavis_cl.datasets.general import GeneralSet
from lavis_cl.errors import UserError
from lavis_cl.metrics.predictions import Prediction
from lavis_cl.metrics.scorers import PER_TASK
from lavis_cl.metrics.stages import BLIND, SHUFFLED, TRUE_TASK, ZERO_SHOT, Kind, Stage, after_task
from lavis_cl.metrics.tally import GENERAL
from lavis_cl.reports.answers import Answers, ByName, Scored, merged, same_questions
from lavis_cl.reports.entry import Entry, settings_with
from lavis_cl.seeds import short_hash
from lavis_cl.storage.checkpoint import Checkpoint
from lavis_cl.storage.results import Results, TrainingLog
from lavis_cl.storage.stored_run import StoredRun
from lavis_cl.storage.verdict import VERDICT

R = TypeVar("R", bound=StoredRun)
SEQUENCE = "sequence"  # its folder, within the new run's


@dataclass(frozen=True)
class Ending:
    """What a step has made of the model."""

    checkpoint: Checkpoint
    scored: Scored
    bare_general: ByName
    general_sets: Mapping[str, GeneralSet]
    moved: Collection[str] = ()  # the tasks whose data was changed
    blind: ByName = field(default_factory=dict)  # for those among them that keep an old test


def with_old_tasks(run: R) -> R:
    """The sequence that the run ends, if one was written, and otherwise the run."""
    joined = type(run)(run.path / SEQUENCE)
    return joined if joined.results_file.exists() else run


def check_joined(run: StoredRun) -> None:
    """Refuses a `learn` that was stopped after its training. It would pass for a whole one that forgot nothing."""
    results = run.results
    is_concluded = with_old_tasks(run) is not run or (run.path / VERDICT).exists()
    if not results.continued_from or results.rescored_from or is_concluded:
        return
    # `learn` scores the old tests with the old model first, so those evaluations tell what it set out to do.
    evaluations = [evaluation.results for evaluation in run.evaluations()]
    before = [one for one in evaluations if len(one.training_record.continued_from) < len(results.continued_from)]
    if before and results.code:  # before format 2 there was no verdict, so its absence says nothing
        raise UserError(
            f"the `learn` that wrote {run.path} was stopped before it had scored the old tasks; run the same `learn` "
            "command again, which trains nothing anew"
        )


def join(folder: StoredRun, base: Checkpoint, steps: Sequence[Answers], ending: Ending) -> None:
    """Writes the sequence, if any task has test questions. `steps` are the rows from `base` on, without the last."""
    runs, final = [run for run in ending.scored.runs if run.results.split == "test"], ending.scored.answers("test")
    if not runs:
        return
    old, scorers = with_old_tasks(Entry(base.run_folder)), _scorers([run.results for run in runs], ending)
    # The old run may have gone on beyond `base`, with a model that is not this one's past.
    comparable = _comparable(old, runs[-1].results, final, scorers) & {*base.tasks, *final.general}
    tasks = [task for task in ending.checkpoint.tasks if task in final.tasks]
    rows = [*_past_rows([*_earlier_rows(old, comparable), *steps], tasks, ending), final]

    def listed(answers: ByName) -> list[Prediction]:
        return [line for task in tasks for line in answers.get(task, ())]

    stages = {ZERO_SHOT: listed(merged(run.predictions_by_task(ZERO_SHOT) for run in runs))}
    stages[Stage(Kind.GENERAL, 0)] = [line for lines in ending.bare_general.values() for line in lines]
    for row in rows:
        stages[after_task(len(row.tasks))] = listed(row.tasks)
        if row.general.keys() == final.general.keys():
            stages[Stage(Kind.GENERAL, len(row.tasks))] = [line for lines in row.general.values() for line in lines]
    unchanged = comparable - set(ending.moved)
    old_blind = old.predictions_by_task(BLIND) if unchanged else {}
    blind = {task: lines for task, lines in old_blind.items() if task in unchanged} | ending.blind
    for stage, earlier in ((BLIND, blind), (SHUFFLED, {}), (TRUE_TASK, {})):
        found = merged([earlier, *(run.predictions_by_task(stage) for run in runs)])
        whole = {task: lines for task, lines in found.items() if same_questions(lines, final.tasks[task])}
        if stage != TRUE_TASK or len(whole) == len(tasks):
            stages[stage] = listed(whole)

    spans = [tasks[start:end] for start, end in pairwise([0, *(len(row.tasks) for row in rows)])]
    results = _described([run.results for run in runs], old, base, ending, spans)
    folder.write_copy(results, {stage: lines for stage, lines in stages.items() if lines}, runs[-1])


def _scorers(parts: Sequence[Results], ending: Ending) -> dict[str, str]:
    """By task and by general set."""
    of_tasks = {task: scorer for part in parts for task, scorer in part.rules.scorers.items()}
    return of_tasks | {name: one.scorer for name, one in ending.general_sets.items()}


def _comparable(old: StoredRun, now: Results, final: Answers, scorers: Mapping[str, str]) -> set[str]:
    """The tasks and general sets that the old run scored on the very same questions, and in the same way."""
    results = old.read_results()
    if not results or not results.complete or results.continued_from or _answering(results) != _answering(now):
        return set()
    then = old.final_predictions | old.predictions_by_task(Stage(Kind.GENERAL, len(results.tasks)))
    old_scorers = {**results.rules.scorers, **results.compositional_scorers}
    return {
        name
        for name, lines in (final.tasks | final.general).items()
        if name in then and same_questions(then[name], lines) and old_scorers[name] == scorers[name]
    }


def _answering(results: Results) -> tuple[str, dict[str, object]]:
    return results.backbone.precision, settings_with({"model": results.config["model"]}, results, BINDING, SCORING)


def _earlier_rows(old: StoredRun, names: Collection[str]) -> list[Answers]:
    def named(stage: Stage) -> ByName:
        return {name: lines for name, lines in old.predictions_by_task(stage).items() if name in names}

    rows = [stage for stage in old.results.stages_done if stage.is_row] if names else []
    return [Answers(named(stage), named(Stage(Kind.GENERAL, stage.number))) for stage in rows]


def _past_rows(earlier: Sequence[Answers], tasks: Sequence[str], ending: Ending) -> list[Answers]:
    """Those that have the first so many of `tasks`, each more than the one before, and nothing of a forgotten task."""
    rows: list[Answers] = []
    for row in earlier:
        row = replace(row, tasks={task: lines for task, lines in row.tasks.items() if task not in ending.moved})
        count, count_before = len(row.tasks), len(rows[-1].tasks) if rows else 0
        is_next = count_before < count < len(tasks) and row.tasks.keys() == set(tasks[:count])
        if is_next and row.experts <= set(ending.checkpoint.tasks):
            rows.append(row)
    return rows


def _described(
    parts: Sequence[Results], old: Entry, base: Checkpoint, ending: Ending, spans: Sequence[list[str]]
) -> Results:
    """The last of `parts`, with what it says of tasks and data extended to the others. `spans` has the tasks that each
    row of the matrix adds."""
    last, record, tasks = parts[-1], ending.checkpoint.metadata.run, [task for span in spans for task in span]
    earlier = old.read_results()  # a checkpoint may have been copied without its run
    scorers = {task: scorer for task, scorer in _scorers(parts, ending).items() if task in tasks}
    has_one_scorer = len(set(scorers.values())) == 1
    notes = [last.benchmark.note, "The tasks were learned in several steps."]
    for span in (span for span in spans if len(span) > 1):
        notes.append(f"{', '.join(span)} share a row, so what they forgot before it does not count in the metrics.")
    if unscored := [task for task in ending.checkpoint.tasks if task not in tasks]:
        notes.append(f"The model has also learned {', '.join(unscored)}, which these figures do not cover.")
    benchmark: dict[str, object] = {"note": " ".join(notes), "task_scorers": {} if has_one_scorer else scorers}
    for key in ("answer_tokens", "instructions", "disjoint_answers"):
        by_task = {task: value for part in parts for task, value in (getattr(part.benchmark, key) or {}).items()}
        benchmark[key] = by_task or getattr(last.benchmark, key)
    trained = (earlier.data_sha256["train"] if earlier else {}) | record.data_sha256["train"]
    checksums = {
        "train": {task: trained[task] for task in tasks if task in trained},
        "test": {task: _of_all([p.data_sha256["test"][task] for p in parts if task in p.tasks]) for task in tasks},
        GENERAL: {name: one.questions.content_sha256 for name, one in ending.general_sets.items()},
    }
    final = ending.scored.answers("test")
    counts = {"test": final.tasks, GENERAL: final.general}
    before = [*base.metadata.run.training, *(earlier.training if earlier else ())]
    logs = _logs(spans, before, record.training, adds_time=record.config["run"].get("if_learned") == "more")
    changes = {
        "tasks": tasks,
        "scorer": scorers[tasks[0]] if has_one_scorer else PER_TASK,
        "compositional_scorers": {name: one.scorer for name, one in ending.general_sets.items()},
        "benchmark": last.benchmark.model_copy(update=benchmark),
        "data_sha256": checksums,
        "sample_counts": {split: {name: len(lines) for name, lines in of.items()} for split, of in counts.items()},
        "training": logs,
        "kept_bytes": logs[-1].kept_bytes,
        "checkpoint": None,
        "trained": None,
        "continued_from": [],
        "earlier_folders": record.earlier_folders,
        "joined_from": short_hash(repr(sorted(old.recipe.items()))) if earlier else base.lineage[-1].sha256,
    }
    return last.model_copy(update=changes)


def _of_all(checksums: Sequence[str]) -> str:
    return checksums[0] if len(checksums) == 1 else hashlib.sha256("".join(checksums).encode()).hexdigest()


def _logs(
    spans: Sequence[list[str]], before: Sequence[TrainingLog], new: Sequence[TrainingLog], adds_time: bool
) -> list[TrainingLog]:
    """One for each span. The last says what is kept now. A time of 0 is one that is not known in full."""
    by_tasks = {tuple(log.tasks): log for log in before}
    for log in new:
        earlier = by_tasks.get(tuple(log.tasks), TrainingLog())
        by_tasks[tuple(log.tasks)] = log
        if adds_time:
            seconds = earlier.seconds + log.seconds if earlier.seconds else 0.0
            by_tasks[tuple(log.tasks)] = log.model_copy(update={"seconds": seconds})
    sizes = new[-1].model_dump(include={"global_batch_size", "world_size", "trainable_parameters", "kept_bytes"})
    logs = []
    for span in spans:
        parts = [by_tasks.get((task,), TrainingLog()).seconds for task in span]
        together = TrainingLog(task=" + ".join(span), tasks=span, seconds=sum(parts) if all(parts) else 0.0, **sizes)
        logs.append(by_tasks.get(tuple(span), together))
    return [*logs[:-1], logs[-1].model_copy(update={"kept_bytes": new[-1].kept_bytes})]
