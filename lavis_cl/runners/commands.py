"""What `train` and `evaluate` do, in an order that finds a user's mistakes before any model is loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lavis.tasks import setup_task

from lavis_cl.datasets.base import Benchmark
from lavis_cl.datasets.unlabelled import add_unlabelled
from lavis_cl.errors import UserError
from lavis_cl.methods.registry import file_sha256
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.runners.config import ContinualConfig
from lavis_cl.runners.continual import RunnerContinual
from lavis_cl.runners.devices import choose_device, choose_dtype, process_group
from lavis_cl.runners.provenance import data_checksums
from lavis_cl.runners.run_folder import RunFolder
from lavis_cl.seeds import seed_everything

logger = logging.getLogger(__name__)


def train(config: ContinualConfig) -> dict[str, Any]:
    """Runs or resumes the task sequence. Returns what `results.json` holds."""
    with training_runner(config, training_data(config)) as runner:
        return runner.train()


def check_output_folder(config: ContinualConfig) -> None:
    if config.model_cfg.get("checkpoint"):
        raise UserError("model.checkpoint is for evaluation; to resume, run again with the same run.output_dir")
    RunFolder(config.output_dir).check_settings(config.sections(), file_sha256(config.model.method_class))


def training_data(config: ContinualConfig) -> Benchmark:
    """Builds the shards, and refuses an output folder that holds another run."""
    check_output_folder(config)
    source = config.unlabelled_source()
    benchmark = config.builder.build_datasets(config.builder.select(config.run.eval_split))
    if source:
        add_unlabelled(benchmark, config.builder, source)
    RunFolder(config.output_dir).check_data(data_checksums(benchmark))
    return benchmark


@contextmanager
def training_runner(config: ContinualConfig, benchmark: Benchmark) -> Iterator[RunnerContinual]:
    with RunFolder(config.output_dir).in_use():
        check_output_folder(config)  # again: another run may have come and gone while the shards were built
        RunFolder(config.output_dir).check_data(data_checksums(benchmark))
        with _runner(config, benchmark) as runner:
            yield runner


def evaluate(config: ContinualConfig) -> dict[str, Any]:
    """Scores `model.checkpoint`, on the configured tasks that it has learned."""
    if not config.model_cfg.get("checkpoint"):
        raise UserError("model.checkpoint is not set; add --options model.checkpoint=RUN_FOLDER")
    checkpoint, builder = Checkpoint.find(Path(config.model_cfg.checkpoint).expanduser()), config.builder
    checkpoint.check_settings(config.model.as_section())
    checkpoint.read_tensors()  # so that damage shows before the zero-shot pass
    _check_fair(checkpoint, builder.about(config.run.eval_split), builder.key)
    if unlearned := [task for task in builder.tasks if task not in checkpoint.tasks]:
        if unlearned == builder.tasks:
            raise UserError(f"{checkpoint.folder} learned {', '.join(checkpoint.tasks)}: none is a configured task")
        logger.warning("Not scored, as the checkpoint has not learned them: %s", ", ".join(unlearned))
        builder.tasks = [task for task in builder.tasks if task not in unlearned]
    with _runner(config, builder.build_datasets(builder.select(config.run.eval_split), with_train=False)) as runner:
        return runner.evaluate(checkpoint)


def _check_fair(checkpoint: Checkpoint, scored: dict[str, Any], key: str) -> None:
    """Refuses to score a model on its own training questions, or under another protocol than it was trained for."""
    trained = checkpoint.about["run"]["benchmark"]
    for name, value in scored["conditions"].items():
        if trained["conditions"].get(name, value) != value:
            raise UserError(
                f"{checkpoint.folder} was trained with {key}.{name}={trained['conditions'][name]}, and cannot be "
                f"scored fairly with {value}"
            )
    for task, style in (scored["disjoint_answers"] or {}).items():
        if task in checkpoint.tasks and trained["disjoint_answers"][task] != style:
            raise UserError(
                f"{checkpoint.folder} learned task '{task}' as {trained['disjoint_answers'][task]}, and cannot be "
                f"scored fairly with {style}; these follow the benchmark's own order of tasks and {key}.answer_prefixes"
            )
    if trained["name"] != scored["name"]:
        logger.warning("The checkpoint was trained on %s, and is scored on %s.", trained["name"], scored["name"])
    elif scored["held_out"] > trained["held_out"]:
        raise UserError(
            f"{checkpoint.folder} was trained on these validation images; they are held out only in runs with "
            f"run.eval_split=val and {key}.val_fraction at {scored['held_out']} or more"
        )


@contextmanager
def _runner(config: ContinualConfig, benchmark: Benchmark) -> Iterator[RunnerContinual]:
    device = choose_device(config.run.device)
    dtype = choose_dtype(config.run.precision, device)
    with process_group(device):
        seed_everything(config.run.seed, "model")
        model = config.model_class(config.model, device, dtype)
        yield RunnerContinual(config, setup_task(config), model, benchmark)
