"""What `train` and `evaluate` do, in an order that finds a user's mistakes before any model is loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lavis.tasks import setup_task

from lavis_cl.datasets.base import Benchmark
from lavis_cl.datasets.unlabelled import add_unlabelled
from lavis_cl.errors import UserError
from lavis_cl.files import user_path
from lavis_cl.methods.base import Method
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.plugins import file_sha256
from lavis_cl.runners.config import ContinualConfig
from lavis_cl.runners.continual import RunnerContinual
from lavis_cl.runners.devices import choose_device, choose_dtype, process_group
from lavis_cl.runners.fairness import check_fair, check_sequel
from lavis_cl.runners.provenance import data_checksums
from lavis_cl.runners.run_folder import RunFolder
from lavis_cl.seeds import seed_everything

logger = logging.getLogger(__name__)


def train(config: ContinualConfig) -> dict[str, Any]:
    """Runs or resumes the task sequence. Returns what `results.json` holds."""
    with training_runner(config, training_data(config)) as runner:
        return runner.train()


def check_output_folder(config: ContinualConfig) -> None:
    if config.checkpoint:
        raise UserError(
            "model.checkpoint is for evaluation; to resume, run again with the same run.output_dir, and to learn "
            "further tasks, set run.continue_from"
        )
    folder = RunFolder(config.output_dir)
    if config.base:
        _check_base(config, config.base)
    folder.check_settings(config.sections(), file_sha256(config.model.method_class))
    folder.check_base(config.base.lineage if config.base else [])


def _check_base(config: ContinualConfig, base: Checkpoint) -> None:
    base.check_settings(config.model.as_section())
    if config.output_dir.resolve().is_relative_to(base.run_folder.resolve()):
        raise UserError(f"{base.run_folder} stays as it is, so the new run needs a folder outside it")
    if config.model.method_class.lessons is not Method.lessons:
        raise UserError(f"{config.model.method_name} learns several tasks at once, and cannot add one later")
    known = {task.casefold() for task in base.tasks}
    if again := [task for task in config.builder.tasks if task.casefold() in known]:
        raise UserError(
            f"{base.folder} has learned the task '{again[0]}' already; give the new one another name, or leave it out "
            f"with {config.builder.key}.task_order"
        )
    check_sequel(base, config.builder)


def training_data(config: ContinualConfig) -> Benchmark:
    """Builds the shards, and refuses an output folder that holds another run."""
    check_output_folder(config)
    folder = RunFolder(config.output_dir)
    if (results := folder.read_results()) is None:
        return _build(config)
    benchmark = build_as_stored(config, results["config"]["datasets"], results.get("data_root"), results["data_sha256"])
    folder.check_data(data_checksums(benchmark))
    return benchmark


def _build(config: ContinualConfig) -> Benchmark:
    source = None if config.checkpoint else config.unlabelled_source()
    benchmark = config.builder.build_benchmark(config.builder.select(config.run.eval_split))
    if source:
        add_unlabelled(benchmark, config.builder, source)
    return benchmark


def build_as_stored(
    config: ContinualConfig, datasets: dict[str, Any], data_root: str | None, checksums: dict[str, dict[str, str]]
) -> Benchmark:
    """Reads the files as a stored run did, whose `datasets` section, `data_root` and checksums these are."""
    (stored,) = datasets.values()
    if root := data_root or (stored.get("root") and str(user_path(stored["root"]).absolute())):
        config.data_root = root
        config.builder.name_images_under(root)

    def is_same(benchmark: Benchmark) -> bool:
        found = data_checksums(benchmark)
        return all(wanted.items() <= found.get(split, {}).items() for split, wanted in checksums.items())

    if is_same(benchmark := _build(config)):
        return benchmark
    config.builder.read_as_first_release()
    if not is_same(released := _build(config)):
        return benchmark
    logger.warning(
        "The run was stored by version 0.1, and its files are read by that version's rules: ten votes are normalised "
        "before they are stored, and only a file named val is for validation. A new run takes them as they are."
    )
    return released


@contextmanager
def training_runner(config: ContinualConfig, benchmark: Benchmark) -> Iterator[RunnerContinual]:
    with RunFolder(config.output_dir).in_use():
        check_output_folder(config)  # again: another run may have come and gone while the shards were built
        RunFolder(config.output_dir).check_data(data_checksums(benchmark))
        with _runner(config, benchmark) as runner:
            yield runner


def evaluate(config: ContinualConfig) -> dict[str, Any]:
    """Scores `model.checkpoint`, on the configured tasks that it has learned."""
    checkpoint, builder = config.checkpoint, config.builder
    if not checkpoint:
        raise UserError("model.checkpoint is not set; add --options model.checkpoint=RUN_FOLDER")
    checkpoint.check_settings(config.model.as_section())
    checkpoint.read_tensors()  # so that damage shows before the zero-shot pass
    check_fair(checkpoint, builder, config.run.eval_split)
    if unlearned := [task for task in builder.tasks if task not in checkpoint.tasks]:
        if unlearned == builder.tasks:
            raise UserError(f"{checkpoint.folder} learned {', '.join(checkpoint.tasks)}: none is a configured task")
        logger.warning("Not scored, as the checkpoint has not learned them: %s", ", ".join(unlearned))
        builder.tasks = [task for task in builder.tasks if task not in unlearned]
    with _runner(config, builder.build_benchmark(builder.select(config.run.eval_split))) as runner:
        return runner.evaluate(checkpoint)


@contextmanager
def _runner(config: ContinualConfig, benchmark: Benchmark) -> Iterator[RunnerContinual]:
    device = choose_device(config.run.device)
    dtype = choose_dtype(config.run.precision, device)
    with process_group(device):
        seed_everything(config.run.seed, "model")
        model = config.model_class(config.model, device, dtype)
        yield RunnerContinual(config, setup_task(config), model, benchmark)
