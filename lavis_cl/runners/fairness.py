"""Refuses to score a model on its own training questions, or under another protocol than it was trained for."""

import logging
from itertools import product

from lavis_cl.datasets.base import ContinualBuilder
from lavis_cl.errors import UserError
from lavis_cl.storage.checkpoint import Checkpoint
from lavis_cl.storage.results import BenchmarkInfo

logger = logging.getLogger(__name__)


def check_fair(checkpoint: Checkpoint, builder: ContinualBuilder, split: str) -> None:
    """Against each run that taught it one of the builder's tasks, or else against all of them."""
    runs = [run for run in checkpoint.lineage if set(run.tasks) & set(builder.tasks)] or checkpoint.lineage
    for run in runs:
        _check(f"{checkpoint.folder}", run.tasks, run.benchmark, builder.info(split), builder.key)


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
            f"run.eval_split=val and {key}.val_fraction at {scored.held_out} or more"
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
