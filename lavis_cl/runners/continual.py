"""The loop over tasks: score the bare backbone, then learn, save and score each task in turn."""

import hashlib
import logging
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from lavis.common.dist_utils import get_world_size, is_main_process
from lavis.common.registry import registry
from lavis.runners.runner_base import RunnerBase
from safetensors.torch import save

from lavis_cl.datasets.base import Benchmark
from lavis_cl.errors import UserError
from lavis_cl.metrics.continual import METRICS, summarize
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.models.continual import ContinualModel
from lavis_cl.runners.batches import BatchSource
from lavis_cl.runners.config import ContinualConfig
from lavis_cl.runners.devices import barrier, gather
from lavis_cl.runners.optimization import optimize
from lavis_cl.runners.provenance import provenance
from lavis_cl.runners.run_folder import RunFolder
from lavis_cl.runners.scoring import Scoring
from lavis_cl.runners.task_data import CurrentTask
from lavis_cl.seeds import seed_everything
from lavis_cl.tasks.continual_vqa import ContinualVQATask

logger = logging.getLogger(__name__)


@registry.register_runner("runner_continual")
class RunnerContinual(RunnerBase):
    """LAVIS's runner has one optimiser, one DDP wrapper, and checkpoints without frozen weights. Here the first two
    are made anew for each task, and a checkpoint keeps the frozen experts."""

    def __init__(
        self, cfg: ContinualConfig, task: ContinualVQATask, model: ContinualModel, datasets: Benchmark, job_id: str = ""
    ) -> None:
        super().__init__(cfg, task, model, datasets, job_id)
        self.run = cfg.run
        self.tasks = datasets.tasks
        self.sources = {
            mode: BatchSource(model, processor, datasets.cache_dir, cfg.run)
            for mode, processor in cfg.image_processors.items()
        }

    @property
    def model(self) -> ContinualModel:
        return self._model

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def use_distributed(self) -> bool:
        return get_world_size() > 1

    def setup_output_dir(self) -> None:
        self.output_dir = Path(self.config.run.output_dir).expanduser()

    def train(self) -> dict[str, Any]:
        """Runs whatever the output folder does not hold yet, and returns the results."""
        folder = RunFolder(self.output_dir)
        scoring = self._scoring(folder)
        results, checkpoint = folder.read_results(), Checkpoint.latest(self.output_dir)
        barrier()  # all ranks have seen the same folder before one writes to it
        if results is None:
            results = self._begin(scoring, self.tasks)
            results |= {"complete": False, "matrix": [], "routing": [], "training": []}
            folder.write_results(results)
        else:
            self._resume(results, checkpoint)

        for index in range(len(results["matrix"]), len(self.tasks)):
            if index == len(self.model.method.tasks):
                results["training"].append(self._learn(index))
                if is_main_process():
                    self.model.save_checkpoint(Checkpoint.folder_for(self.output_dir, index + 1), results["training"])
            is_last = index == len(self.tasks) - 1
            row, routing = scoring.row(f"task_{index + 1:02d}", self.tasks[: index + 1], results if is_last else None)
            results["matrix"].append(row)
            results["routing"].append(routing)
            routed = f", routed right {fmean(routing):.2f}" if routing else ""
            logger.info("After %s: mean accuracy %.2f%s, per task %s", self.tasks[index], fmean(row), routed, row)
            if is_last:
                self._finish(results, scoring, routing)
                results |= {"complete": True, "metrics": summarize(results["matrix"])}
            folder.write_results(results)
        return results

    def evaluate(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Scores the bare backbone and then the checkpoint, on the configured tasks that it has learned."""
        tasks = [task for task in self.tasks if task in checkpoint.tasks]
        about = provenance(self.config, self.datasets, self.model)
        # Named by what was scored and how, so that one evaluation never replaces a different one.
        variant = hashlib.sha256(repr((about, checkpoint.about)).encode()).hexdigest()[:8]
        name = f"task_{len(checkpoint.tasks):02d}_{self.run.eval_split}_{variant}"
        folder = RunFolder(self.output_dir / "evaluations" / name)
        scoring = self._scoring(folder)
        self.model.check_checkpoint(checkpoint)
        results = self._begin(scoring, tasks)
        self.model.load_checkpoint(checkpoint.folder)
        row, routing = scoring.row("checkpoint", tasks, results)
        self._finish(results, scoring, routing)
        results |= {"checkpoint": str(checkpoint.folder), "accuracy": row, "routing": routing}
        results["metrics"] |= {"ap": fmean(row), "faa": fmean(row)}
        folder.write_results(results)
        logger.info("Wrote %s", folder.results_file)
        return results

    def _scoring(self, folder: RunFolder) -> Scoring:
        return Scoring(self.model, self.task, self.datasets.splits[self.run.eval_split], self.sources["eval"], folder)

    def _begin(self, scoring: Scoring, tasks: list[str]) -> dict[str, Any]:
        zero_shot = scoring.zero_shot(tasks)
        logger.info("Zero-shot: mean accuracy %.2f, per task %s", fmean(zero_shot["zero_shot"]), zero_shot["zero_shot"])
        pending = {
            "metrics": dict.fromkeys(METRICS),
            "router_accuracy": None,
            "shuffled_images": None,
            "thumbnails": {},
        }
        return {"tasks": tasks} | zero_shot | pending | provenance(self.config, self.datasets, self.model)

    def _finish(self, results: dict[str, Any], scoring: Scoring, routing: list[float] | None) -> None:
        results["router_accuracy"] = fmean(routing) if routing else None
        if self.run.shuffled_control:
            results["shuffled_images"] = scoring.with_shuffled_images(results["tasks"])

    def _resume(self, results: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        if results["backbone"] != provenance(self.config, self.datasets, self.model)["backbone"]:
            raise UserError(f"{self.output_dir} holds a run with other backbone weights or another precision")
        learned, scored = len(checkpoint.tasks) if checkpoint else 0, len(results["matrix"])
        if results["complete"]:
            logger.info("%s holds the finished run.", self.output_dir)
        elif learned not in (scored, scored + 1):
            raise UserError(f"cannot resume {self.output_dir}: {scored} tasks are scored, but {learned} are saved")
        elif checkpoint:
            self.model.load_checkpoint(checkpoint.folder)
            last = checkpoint.about["training"][-1]
            results["training"] = checkpoint.about["training"]
            logger.info("Resuming after task %d of %d.", learned, len(self.tasks))
            if last["world_size"] != get_world_size():
                logger.warning(
                    "The run began on %d ranks with steps of %d samples, and goes on with %d and %d. It will not equal "
                    "an unbroken run.",
                    *(last["world_size"], last["global_batch_size"]),
                    *(get_world_size(), self.run.step_size(get_world_size())),
                )

    def _learn(self, index: int) -> dict[str, Any]:
        name, started = self.tasks[index], time.monotonic()
        shards = self.datasets.splits["train"][name]
        logger.info("Task %d of %d: %s, %d questions", index + 1, len(self.tasks), name, len(shards))
        seed_everything(self.run.seed, "begin", index)
        self.model.add_task(name)
        current = CurrentTask(name, shards, self.model, self.sources["eval"])
        records = self.model.method.begin_task(current)
        figures = optimize(self.model, records, shards.images, self.sources["train"], self.run)
        seed_everything(self.run.seed, "end", index)
        report = self.model.method.end_task(current)
        shards.release()

        if len(set(gather(self._hash_learned()))) > 1:
            raise RuntimeError(f"the ranks hold different weights after task '{name}'")
        figures["trainable_parameters"] += current.fitted_parameters
        figures |= {"router_parameters": current.fitted_parameters, "seconds": round(time.monotonic() - started, 1)}
        logger.info(
            "Learned %s from %d samples in %.0f s: %s trainable parameters, loss per epoch %s",
            *(name, len(records), figures["seconds"], f"{figures['trainable_parameters']:,}"),
            " ".join(f"{loss:.3f}" for loss in figures["epoch_losses"]),
        )
        return {"task": name, "samples": len(records), **figures, **report}

    def _hash_learned(self) -> str:
        digest = hashlib.sha256()
        for key, tensor in self.model.learned_tensors().items() if self.use_distributed else ():
            digest.update(save({key: tensor.to("cpu", copy=True)}))
        return digest.hexdigest()
