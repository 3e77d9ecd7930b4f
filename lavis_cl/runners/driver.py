"""What `train` and `evaluate` do, in an order that finds a user's mistakes before any model is loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lavis_cl.config.paths import user_path
from lavis_cl.datasets.base import Benchmark
from lavis_cl.datasets.unlabelled import add_unlabelled
from lavis_cl.errors import UserError
from lavis_cl.models.continual import ContinualModel
from lavis_cl.models.devices import choose_device, choose_dtype
from lavis_cl.runners.continual import ContinualRunner
from lavis_cl.runners.experiment import Experiment
from lavis_cl.runners.fairness import check_fair
from lavis_cl.runners.preflight import check_data, check_training
from lavis_cl.runners.process_group import process_group
from lavis_cl.seeds import seed_everything
from lavis_cl.storage.results import Checksums, Results
from lavis_cl.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def train(experiment: Experiment) -> Results:
    """Runs or resumes the task sequence."""
    with training_runner(experiment, training_data(experiment)) as runner:
        return runner.train()


def evaluate(
    experiment: Experiment, benchmark: Benchmark | None = None, model: ContinualModel | None = None
) -> Results:
    """Scores `model.checkpoint`, on the configured tasks that it has learned."""
    with _runner(experiment, benchmark or evaluation_data(experiment), model) as runner:
        return runner.evaluate()


def training_data(experiment: Experiment) -> Benchmark:
    """Builds the shards, and refuses an output folder that holds another run."""
    check_training(experiment)
    if (stored := RunFolder(experiment.output_dir).read_results()) is None:
        return _build(experiment)
    benchmark = build_as_stored(experiment, stored.dataset_settings, stored.data_root, stored.data_sha256)
    check_data(experiment, benchmark)
    return benchmark


def evaluation_data(experiment: Experiment) -> Benchmark:
    checkpoint, builder = experiment.checkpoint, experiment.builder
    if not checkpoint:
        raise UserError("model.checkpoint is not set; add --options model.checkpoint=RUN_FOLDER")
    experiment.model.check_fits(checkpoint)
    checkpoint.read_tensors()  # so that damage shows before the zero-shot pass
    check_fair(checkpoint, builder, experiment.run.eval_split)
    if unlearned := [task for task in builder.tasks if task not in checkpoint.tasks]:
        if unlearned == builder.tasks:
            raise UserError(f"{checkpoint.folder} learned {', '.join(checkpoint.tasks)}: none is a configured task")
        logger.warning("Not scored, as the checkpoint has not learned them: %s", ", ".join(unlearned))
        builder.tasks = [task for task in builder.tasks if task not in unlearned]
    return _build(experiment)


def _build(experiment: Experiment) -> Benchmark:
    source = None if experiment.checkpoint else experiment.unlabelled_source()
    benchmark = experiment.builder.build_benchmark(experiment.builder.select(experiment.run.eval_split))
    if source:
        add_unlabelled(benchmark, experiment.builder, source)
    return benchmark


def build_as_stored(
    experiment: Experiment, settings: dict[str, Any], data_root: str | None, checksums: Checksums
) -> Benchmark:
    """Reads the files as a stored run did, whose data set's `settings`, `data_root` and `checksums` these are."""
    builder = experiment.builder
    if root := data_root or (settings.get("root") and str(user_path(settings["root"]).absolute())):
        if root != experiment.data_root:
            builder.name_images_under(root)
        experiment.data_root = root

    def is_same(found: Checksums) -> bool:
        return all(wanted.items() <= found.get(split, {}).items() for split, wanted in checksums.items())

    if not is_same((benchmark := _build(experiment)).checksums):
        builder.read_as_first_release()
        if not is_same((released := _build(experiment)).checksums):
            return benchmark
        benchmark = released
    if builder.first_release:
        logger.warning(
            "The run was stored by version 0.1, and its files are read by that version's rules, under which votes are "
            "normalised before they are stored. A new run takes them as they are."
        )
    return benchmark


def build_model(experiment: Experiment, kind: type[ContinualModel] = ContinualModel) -> ContinualModel:
    """On this rank's device, and equal on all ranks."""
    device = choose_device(experiment.run.device)
    dtype = choose_dtype(experiment.run.precision, device)
    seed_everything(experiment.run.seed, "model")
    return kind(experiment.model, device, dtype)


@contextmanager
def training_runner(
    experiment: Experiment, benchmark: Benchmark, model: ContinualModel | None = None
) -> Iterator[ContinualRunner]:
    with RunFolder(experiment.output_dir).in_use():
        check_training(experiment)  # again: another run may have come and gone while the shards were built
        check_data(experiment, benchmark)
        with _runner(experiment, benchmark, model) as runner:
            yield runner


@contextmanager
def _runner(experiment: Experiment, benchmark: Benchmark, model: ContinualModel | None) -> Iterator[ContinualRunner]:
    with process_group(choose_device(experiment.run.device)):
        yield ContinualRunner(experiment, model or build_model(experiment), benchmark)
