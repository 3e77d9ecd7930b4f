"""Refuses to score a model on its own training questions, or under another protocol than it was trained for."""

import logging
from typing import Any

from lavis_cl.datasets.base import ContinualBuilder
from lavis_cl.errors import UserError
from lavis_cl.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def check_fair(checkpoint: Checkpoint, builder: ContinualBuilder, split: str) -> None:
    """Against each run that taught it one of the builder's tasks, or else against all of them."""
    runs = [run for run in checkpoint.lineage if set(run["tasks"]) & set(builder.tasks)] or checkpoint.lineage
    for run in runs:
        _check(f"{checkpoint.folder}", run["tasks"], run["benchmark"], builder.about(split), builder.key)


def _check(model: str, tasks: list[str], trained: dict[str, Any], scored: dict[str, Any], key: str) -> None:
    for name, value in scored["conditions"].items():
        if trained["conditions"].get(name, value) != value:
            raise UserError(
                f"{model} was trained with {key}.{name}={trained['conditions'][name]}, and cannot be scored fairly "
                f"with {value}"
            )
    for task, style in (scored["disjoint_answers"] or {}).items():
        if task in tasks and trained["disjoint_answers"][task] != style:
            raise UserError(
                f"{model} learned task '{task}' as {trained['disjoint_answers'][task]}, and cannot be scored fairly "
                f"with {style}; these follow the benchmark's own order of tasks and {key}.answer_prefixes"
            )
    if trained["name"] != scored["name"]:
        logger.warning("The checkpoint was trained on %s, and is scored on %s.", trained["name"], scored["name"])
    elif scored["held_out"] > trained["held_out"]:
        raise UserError(
            f"{model} was trained on these validation images; they are held out only in runs with "
            f"run.eval_split=val and {key}.val_fraction at {scored['held_out']} or more"
        )
