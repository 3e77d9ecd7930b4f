"""Every figure in `results.json`, worked out from the predictions. Runs and rescoring both come through here."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, Field

from lavis_cl.metrics.continual import METRICS, forgetting, forward_transfer, mean_or_none, summarize, summarize_row
from lavis_cl.metrics.predictions import Prediction, accuracy, by_task, percent
from lavis_cl.metrics.scorers import Rules, scored
from lavis_cl.metrics.stages import (
    BLIND,
    CHECKPOINT,
    COMPOSITIONAL_AFTER,
    COMPOSITIONAL_BEFORE,
    SHUFFLED,
    TRUE_TASK,
    ZERO_SHOT,
    Kind,
    Stage,
)
from lavis_cl.metrics.uncertainty import ByTask, Gain, gain

COMPOSITIONAL, GENERAL = "compositional", "general"  # the data of the tests outside the tasks, beside the splits
CONTROLS = (BLIND, SHUFFLED)  # what a model must beat to show that it sees
IF_ANY = Field(exclude_if=lambda value: not value)  # otherwise left out of the file
IF_KNOWN = Field(exclude_if=lambda value: value is None)


def is_sequence(stages: Collection[Stage], rules: Rules) -> bool:
    """Whether a finished run was scored after each task, or for one that `learn` joined, after each added task."""
    rows = sum(stage.is_row for stage in stages)
    return CHECKPOINT not in stages and (rules.is_joined or rows == len(rules.tasks))


class ExpertScores(BaseModel):
    names: list[str]
    matrix: list[list[float]]  # expert by task
    oracle: list[float]


class GeneralScores(BaseModel):
    questions: int
    zero_shot: float
    accuracy: float  # the latest
    after_each_task: list[float]
    declined: Annotated[float | None, IF_KNOWN] = None


class OfficialScores(BaseModel):
    """By the official scorers with their defects, as published figures are. All other figures use corrected ones."""

    corrected_by: dict[str, str]  # the scorer behind the other figures, by task
    zero_shot: list[float]
    matrix: list[list[float]]
    metrics: dict[str, float | None]


class Scores(BaseModel, frozen=True):
    complete: bool
    """Whether the last task has been scored."""
    zero_shot: list[float]
    """Each task's accuracy before any training."""
    matrix: list[list[float]]
    """Row i has the accuracies on tasks 0 to i, after task i. Joint training and an evaluation have one row.
    After `learn` or `forget`, a row may add several tasks."""
    metrics: dict[str, float | None]
    """AP, AF and the other summaries, in lower case. Each is null until the run is complete, and where it is
    undefined."""
    routing: list[list[float] | None]
    """The percentage of questions that were routed right, shaped like `matrix`. A row is null if nothing routes."""
    router_accuracy: float | None
    """The mean of the last row of `routing`."""
    shuffled_images: list[float | None] | None
    """Each task's final accuracy with shuffled images. A task with one test image has none."""
    compositional: dict[str, dict[str, Any]]
    """For each compositional test, its `questions`, `zero_shot`, `accuracy`, `combinations` and any `oracle`."""
    novel_composition: dict[str, Any] | None
    """VQACL's held-out `group`, and a matrix with its AP and AF for each of `novel` and `seen`."""
    experts: ExpertScores | None
    """With run.score_experts, their `names`, a `matrix` of expert by task, and the upper bound in `oracle`."""
    stages: dict[str, int]
    """The number of predictions in each stage's file."""
    cut_off_answers: Annotated[dict[str, int], IF_ANY] = {}
    """By stage, the answers that were not finished at their limit of tokens."""
    blind: Annotated[list[float | None] | None, IF_KNOWN] = None
    """Each task's accuracy under the blind table."""
    gain_over: Annotated[dict[str, Gain], IF_ANY] = {}
    """For each control, the final gain as `mean` and `by_task`, each with the two ends of its 95% interval."""
    general: Annotated[GeneralScores | None, IF_KNOWN] = None
    """Of all general questions together: `questions`, `zero_shot`, `accuracy`, `after_each_task` and `declined`."""
    general_sets: Annotated[dict[str, GeneralScores], IF_ANY] = {}
    """The same for each set that has a name."""
    declined: Annotated[list[float] | None, IF_KNOWN] = None
    """The percentage of each task's questions that the final router declined."""
    true_task: Annotated[list[float] | None, IF_KNOWN] = None
    """Each task's accuracy when its own expert answers."""
    last_expert: Annotated[list[float] | None, IF_KNOWN] = None
    """With run.score_experts=last, that expert's accuracy on each task."""
    full_matrix: Annotated[list[list[float]] | None, IF_KNOWN] = None
    """With run.score_future, `matrix` with all tasks in each row."""
    official: Annotated[OfficialScores | None, IF_KNOWN] = None
    """Where an official scorer has a defect, the `zero_shot`, `matrix` and `metrics` that it gives."""

    @property
    def general_by_name(self) -> dict[str, GeneralScores]:
        return self.general_sets or ({GENERAL: self.general} if self.general else {})

    @property
    def differs_from_official(self) -> bool:
        official = self.official or self
        return (self.zero_shot, self.matrix) != (official.zero_shot, official.matrix)


def tally(predictions: Mapping[Stage, Sequence[Prediction]], rules: Rules) -> Scores:
    """`predictions` holds the stages done so far, in order."""
    stages, tasks = {stage: by_task(lines) for stage, lines in predictions.items()}, rules.tasks
    rows = [answers for stage, answers in stages.items() if stage.is_row]
    complete = bool(rows) and len(rows[-1]) == len(tasks)
    zero_shot, matrix, metrics = _accuracies(stages, rules)
    routing = [_routing(row, tasks) for row in rows]
    full_matrix = None
    if _of_kind(stages, Kind.FUTURE):
        full_matrix = [row + _row(stages.get(Stage(Kind.FUTURE, len(row)), {}), tasks) for row in matrix]
        if complete:
            metrics["fwt"] = forward_transfer(full_matrix, zero_shot)
    declined = [_declined(rows[-1][task]) for task in tasks if task in rows[-1]] if rows else []
    general = _of_kind(stages, Kind.GENERAL)
    sets = {name: _general([stage[name] for stage in general]) for name in general[0]} if general else {}
    cut_off = {stage.name: sum(p.cut_off for p in lines) for stage, lines in predictions.items()}
    experts, has_every_expert = _of_kind(stages, Kind.EXPERT), Stage(Kind.EXPERT, 1) in stages
    return Scores(
        complete=complete,
        zero_shot=zero_shot,
        matrix=matrix,
        metrics=metrics,
        routing=routing,
        router_accuracy=mean_or_none(routing[-1] or ()) if complete else None,
        blind=_control(stages.get(BLIND), tasks),
        shuffled_images=_control(stages.get(SHUFFLED), tasks),
        gain_over={one.name: gain(rows[-1:], [stages[one]]) for one in CONTROLS if complete and one in stages},
        compositional={name: _compositional(stages, name) for name in stages.get(COMPOSITIONAL_AFTER, ())},
        novel_composition=_novel_composition(rows, tasks, **rules.novel) if rules.novel and complete else None,
        experts=_experts(experts, tasks) if has_every_expert else None,
        last_expert=_row(experts[-1], tasks) if experts and not has_every_expert else None,
        stages={stage.name: len(lines) for stage, lines in predictions.items()},
        cut_off_answers={name: count for name, count in cut_off.items() if count},
        general=_general([[p for lines in stage.values() for p in lines] for stage in general]) if general else None,
        general_sets={} if list(sets) == [GENERAL] else sets,
        declined=[share for share in declined if share is not None] or None,
        true_task=_row(stages[TRUE_TASK], tasks) if TRUE_TASK in stages else None,
        full_matrix=full_matrix,
        official=_official(stages, rules) if rules.corrections else None,
    )


def _of_kind(stages: Mapping[Stage, ByTask], kind: Kind) -> list[ByTask]:
    return [answers for stage, answers in stages.items() if stage.kind is kind]


def _accuracies(
    stages: Mapping[Stage, ByTask], rules: Rules
) -> tuple[list[float], list[list[float]], dict[str, float | None]]:
    """The zero-shot row, the matrix, and its metrics."""
    zero_shot = _row(stages[ZERO_SHOT], rules.tasks)
    matrix = [_row(answers, rules.tasks) for stage, answers in stages.items() if stage.is_row]
    if not matrix or len(matrix[-1]) < len(rules.tasks):
        return zero_shot, matrix, dict.fromkeys(METRICS)
    metrics = summarize(matrix, zero_shot) if is_sequence(stages, rules) else summarize_row(matrix[-1], zero_shot)
    return zero_shot, matrix, metrics


def _official(stages: Mapping[Stage, ByTask], rules: Rules) -> OfficialScores:
    def again(task: str, lines: Sequence[Prediction]) -> Sequence[Prediction]:
        if task not in rules.corrections:
            return lines
        return scored(lines, rules.scorers.__getitem__, with_defects=True, tidied=rules.tidied)

    rescored = {
        stage: {task: again(task, lines) for task, lines in answers.items()}
        for stage, answers in stages.items()
        if stage == ZERO_SHOT or stage.is_row
    }
    zero_shot, matrix, metrics = _accuracies(rescored, rules)
    return OfficialScores(corrected_by=rules.corrections, zero_shot=zero_shot, matrix=matrix, metrics=metrics)


def _declined(predictions: Sequence[Prediction]) -> float | None:
    return None if predictions[0].declined is None else percent(bool(p.declined) for p in predictions)


def _general(stages: Sequence[Sequence[Prediction]]) -> GeneralScores:
    accuracies = [accuracy(lines) for lines in stages]
    return GeneralScores(
        questions=len(stages[0]),
        zero_shot=accuracies[0],
        accuracy=accuracies[-1],
        after_each_task=accuracies[1:],
        declined=_declined(stages[-1]),
    )


def _row(stage: ByTask, tasks: Sequence[str]) -> list[float]:
    return [accuracy(stage[task]) for task in tasks if task in stage]


def _control(answers: ByTask | None, tasks: Sequence[str]) -> list[float | None] | None:
    """A task may lack it. For example, a single image cannot be shuffled."""
    return [accuracy(answers[task]) if task in answers else None for task in tasks] if answers else None


def _routing(stage: ByTask, tasks: Sequence[str]) -> list[float] | None:
    if all(p.expert is None and not p.declined for lines in stage.values() for p in lines):
        return None
    return [percent(p.expert == task for p in stage[task]) for task in tasks if task in stage]


def _compositional(stages: Mapping[Stage, ByTask], test: str) -> dict[str, Any]:
    def figures(pairs: Sequence[tuple[Prediction, Prediction]]) -> dict[str, Any]:
        zero_shot, final = map(accuracy, zip(*pairs, strict=True))
        return {"questions": len(pairs), "zero_shot": zero_shot, "accuracy": final}

    pairs = list(zip(stages[COMPOSITIONAL_BEFORE][test], stages[COMPOSITIONAL_AFTER][test], strict=True))
    groups = defaultdict(list)
    for pair in pairs:
        groups[tuple(sorted(pair[0].combines))].append(pair)
    combinations = [{"tasks": list(tasks), **figures(groups[tasks])} for tasks in sorted(groups) if tasks]
    experts = _of_kind(stages, Kind.COMPOSITIONAL_EXPERT)
    oracle = {"oracle": _oracle(experts, test)} if experts else {}
    return figures(pairs) | {"combinations": combinations} | oracle


def _novel_composition(
    rows: Sequence[ByTask], tasks: Sequence[str], group: int, first_task: str, reported_tasks: Sequence[str]
) -> dict[str, Any] | None:
    """VQACL's test on the object group that only the first task trained on. That task is left out."""
    later = [task for task in tasks if task != first_task]
    if not later:
        return None
    figures: dict[str, Any] = {"group": group, "tasks": later}
    for kind, is_novel in (("novel", True), ("seen", False)):
        parts = [{task: [p for p in row[task] if (p.group == group) == is_novel] for task in row} for row in rows]
        matrix = [_row(part, later) for part in parts if not part.keys().isdisjoint(later)]
        final, lost = dict(zip(later, matrix[-1], strict=True)), dict(zip(later, forgetting(matrix), strict=False))
        figures[kind] = {
            "matrix": matrix,
            "ap": fmean(final.values()),
            "af": mean_or_none(lost.values()),
            "ap_reported": mean_or_none(final[task] for task in reported_tasks if task in final),
            "af_reported": mean_or_none(lost[task] for task in reported_tasks if task in lost),
        }
    return figures


def _experts(stages: Sequence[ByTask], tasks: Sequence[str]) -> ExpertScores:
    """Each expert on each task, and the oracle that takes the best of their answers to each question."""
    return ExpertScores(
        names=[str(stage[tasks[0]][0].expert) for stage in stages],
        matrix=[_row(stage, tasks) for stage in stages],
        oracle=[_oracle(stages, task) for task in tasks],
    )


def _oracle(stages: Sequence[ByTask], task: str) -> float:
    return percent(max(p.score for p in answers) for answers in zip(*(stage[task] for stage in stages), strict=True))
