"""What `train`, `evaluate` and `prepare` do, in an order that finds a user's mistakes before any model is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lavis.tasks import setup_task

from lavis_cl.datasets.base import SPLITS, Benchmark
from lavis_cl.errors import UserError
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.runners.config import ContinualConfig
from lavis_cl.runners.continual import RunnerContinual
from lavis_cl.runners.devices import choose_device, choose_dtype, process_group
from lavis_cl.runners.provenance import data_checksums
from lavis_cl.runners.run_folder import RunFolder
from lavis_cl.seeds import seed_everything


def train(config: ContinualConfig) -> dict[str, Any]:
    """Runs or resumes the task sequence. Returns what `results.json` holds."""
    if config.model_cfg.get("checkpoint"):
        raise UserError("model.checkpoint is for evaluation; to resume, run again with the same run.output_dir")
    folder = RunFolder(Path(config.run.output_dir).expanduser())
    folder.check_settings(config.sections())
    benchmark = config.builder.build_datasets(["train", config.run.eval_split])
    folder.check_data(data_checksums(benchmark))
    with folder.in_use(), _runner(config, benchmark) as runner:
        return runner.train()


def evaluate(config: ContinualConfig) -> dict[str, Any]:
    """Scores `model.checkpoint`."""
    if not config.model_cfg.get("checkpoint"):
        raise UserError("model.checkpoint is not set; add --options model.checkpoint=RUN_FOLDER")
    checkpoint = Checkpoint.find(Path(config.model_cfg.checkpoint).expanduser())
    checkpoint.check_settings(config.model.as_section())
    if not set(checkpoint.tasks) & set(config.builder.tasks):
        raise UserError(
            f"{checkpoint.folder} learned {', '.join(checkpoint.tasks)}: none is among the configured tasks"
        )
    with _runner(config, config.builder.build_datasets([config.run.eval_split])) as runner:
        return runner.evaluate(checkpoint)


def prepare(config: ContinualConfig) -> dict[str, dict[str, int]]:
    """Builds the shards of every split. Returns split -> task -> number of questions."""
    benchmark = config.builder.build_datasets(SPLITS, allow_empty=True)
    return {
        split: dict.fromkeys(benchmark.tasks, 0) | {task: len(shards) for task, shards in by_task.items()}
        for split, by_task in benchmark.splits.items()
    }


@contextmanager
def _runner(config: ContinualConfig, benchmark: Benchmark) -> Iterator[RunnerContinual]:
    device = choose_device(config.run.device)
    dtype = choose_dtype(config.run.precision, device)
    with process_group(device):
        seed_everything(config.run.seed, "model")
        model = config.model_class(config.model, device, dtype)
        yield RunnerContinual(config, setup_task(config), model, benchmark)
