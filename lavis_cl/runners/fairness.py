"""Refuses to score a model on its own training questions, or under another protocol than it was trained for."""

import logging
from itertools import product

from lavis_cl.datasets.base import Benchmark, ContinualBuilder
from lavis_cl.errors import UserError
from lavis_cl.storage.checkpoint import Checkpoint
from lavis_cl.storage.results import BenchmarkInfo, EarlierRun

logger = logging.getLogger(__name__)


def teachers(checkpoint: Checkpoint, builder: ContinualBuilder) -> list[EarlierRun]:
    """The runs that taught it one of the builder's tasks, or else all of them."""
    return [run for run in checkpoint.lineage if set(run.tasks) & set(builder.tasks)] or checkpoint.lineage


def check_fair(checkpoint: Checkpoint, builder: ContinualBuilder, split: str) -> None:
    for run in teachers(checkpoint, builder):
        _check(f"{checkpoint.folder}", run.tasks, run.benchmark, builder.info(split), builder.key)


def check_held_out(teacher: EarlierRun, benchmark: Benchmark) -> None:
    scored = teacher.scored_sha256 if teacher.split == "val" else {}
    if any(scored.get(task, found) != found for task, found in benchmark.checksums["val"].items()):
        logger.warning(
            "These are not the validation questions that the training held out. Images are held out by name, so if "
            "their names or the keys that name their folder have changed, the model was trained on some of them."
        )


def _check(model: str, tasks: list[str], trained: BenchmarkInfo, scored: BenchmarkInfo, key: str) -> None:
    for name, value in scored.conditions.items():
        if trained.conditions.get(name, value) != value:
            raise UserError(
                f"{model} was trained with {key}.{name}={trained.conditions[name]}, and cannot be scored fairly "
                f"with {value}"
            )
    for task, style in (scored.disjoint_answers or {}).items():
        if task in tasks and (learned := (trained.disjoint_answers or {}).get(task)) != style:
            raise UserError(
                f"{model} learned task '{task}' as {learned}, and cannot be scored fairly "
                f"with {style}; these follow the benchmark's own order of tasks and {key}.answer_prefixes"
            )
    if trained.name != scored.name:
        logger.warning("The checkpoint was trained on %s, and is scored on %s.", trained.name, scored.name)
    elif scored.held_out > trained.held_out:
        raise UserError(
            f"{model} was trained on these validation images; they are held out only in runs with "
            f"run.eval_split=val or run.validate_steps, and {key}.val_fraction at {scored.held_out} or more"
        )


def check_sequel(base: Checkpoint, builder: ContinualBuilder) -> None:
    """Refuses tasks that could not follow those of `base` under one protocol."""
    info = builder.info("test")
    if info.novel_composition:
        raise UserError(f"{builder.key}.novel_group needs the whole sequence in one run, without run.continue_from")
    for run in (run for run in base.lineage if run.benchmark.name == info.name):
        for name, value in info.conditions.items():
            if name != "answers" and (before := run.benchmark.conditions.get(name, value)) != value:
                raise UserError(f"{base.folder} was trained with {builder.key}.{name}={before}, not {value}")
    styles = builder.styles or {}
    for task, old in product(builder.tasks if styles else (), base.styles):
        if styles[task].items() & base.styles[old].items():
            raise UserError(
                f"the task '{task}' would get the disjoint answers of '{old}'; set {builder.key}.answers=original"
            )
