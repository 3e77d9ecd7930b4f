"""The loop over tasks: score the bare backbone, then learn, save and score each task in turn."""

import hashlib
import logging
import time
from contextlib import closing
from statistics import fmean
from typing import Any

import torch
from lavis.common.dist_utils import get_world_size, is_main_process
from lavis.common.registry import registry
from lavis.runners.runner_base import RunnerBase

from lavis_cl.datasets.base import Benchmark
from lavis_cl.errors import UserError
from lavis_cl.metrics.tally import CHECKPOINT, after_task
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.models.continual import ContinualModel
from lavis_cl.runners.batches import BatchSource
from lavis_cl.runners.config import ContinualConfig
from lavis_cl.runners.curves import Curves
from lavis_cl.runners.devices import barrier, gather
from lavis_cl.runners.optimization import Training
from lavis_cl.runners.provenance import provenance
from lavis_cl.runners.run_folder import RunFolder
from lavis_cl.runners.scoring import Scoring
from lavis_cl.runners.steps import Stages, by_object_group
from lavis_cl.runners.task_data import CurrentTask
from lavis_cl.seeds import seed_everything, stable_hash
from lavis_cl.tasks.continual_vqa import ContinualVQATask

_KEPT_WITH_CHECKPOINT = ("benchmark", "seed", "config", "data_sha256", "method_file_sha256", "training")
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
        self.lessons = model.method.lessons(self.tasks)
        self.folder = RunFolder(self.output_dir)
        self.about = provenance(cfg, datasets, model)
        processors = cfg.image_processors
        self.sources = {mode: BatchSource(model, p, datasets.cache_dir, cfg.run) for mode, p in processors.items()}
        if processors["train"] == processors["eval"]:  # one feature cache, and so one budget
            self.sources["train"] = self.sources["eval"]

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
        self.output_dir = self.config.output_dir

    def train(self) -> dict[str, Any]:
        """Runs whatever the output folder does not hold yet, and returns the results."""
        stored, checkpoint = self.folder.read_results(), Checkpoint.latest(self.output_dir)
        barrier()  # all ranks have seen the same folder before one writes to it
        scoring = self._scoring(self.folder, stored or self.about | {"training": []})
        results = scoring.results
        if stored:
            self._resume(results, checkpoint)
        else:
            self._score_zero_shot(scoring)

        board = self.output_dir / "tensorboard" if self.run.tensorboard else None
        with closing(Curves(board, sum(task["steps"] for task in results["training"]))) as curves:
            for lesson in self.lessons[len(results["matrix"]) :]:
                learned = self.tasks.index(lesson[-1]) + 1
                if len(self.model.method.tasks) < learned:
                    results["training"].append(self._learn(lesson, curves))
                    if is_main_process():
                        run = {key: results[key] for key in _KEPT_WITH_CHECKPOINT}
                        self.model.save_checkpoint(Checkpoint.folder_for(self.output_dir, learned), run)
                results["kept_bytes"] = results["training"][-1]["kept_bytes"]
                scoring.row(after_task(learned), self.tasks[:learned])
                row, routing = results["matrix"][-1], results["routing"][-1]
                routed = f", routed right {fmean(routing):.2f}" if routing else ""
                logger.info("After %s: mean accuracy %.2f%s, per task %s", " + ".join(lesson), fmean(row), routed, row)
                curves.record({f"accuracy/{task}": value for task, value in zip(self.tasks, row, strict=False)})
                curves.record({"tasks_so_far/accuracy": fmean(row)})
        return results

    def evaluate(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Scores the bare backbone and then the checkpoint."""
        # Named by what was scored and how, so that one evaluation never replaces a different one.
        variant = hashlib.sha256(repr((self.about, checkpoint.about)).encode()).hexdigest()[:8]
        name = f"task_{len(checkpoint.tasks):02d}_{self.run.eval_split}_{variant}"
        folder = RunFolder(self.output_dir / "evaluations" / name)
        trained = checkpoint.about["run"]
        origin = {"checkpoint": str(checkpoint.folder), "trained": trained, "seed": trained["seed"]}
        scoring = self._scoring(folder, self.about | origin)
        self.model.check_checkpoint(checkpoint)
        self._score_zero_shot(scoring)
        self.model.load_checkpoint(checkpoint.folder)
        scoring.row(CHECKPOINT, self.tasks)
        logger.info("Wrote %s", folder.results_file)
        return scoring.results

    def _scoring(self, folder: RunFolder, results: dict[str, Any]) -> Scoring:
        return Scoring(self.model, self.task, self.datasets, self.sources["eval"], self.run, folder, results)

    def _score_zero_shot(self, scoring: Scoring) -> None:
        scoring.zero_shot()
        row = scoring.results["zero_shot"]
        logger.info("Zero-shot: mean accuracy %.2f, per task %s", fmean(row), row)

    def _resume(self, results: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        if results["backbone"] != self.about["backbone"]:
            raise UserError(f"{self.output_dir} holds a run with other backbone weights or another precision")
        learned, scored = len(checkpoint.about["run"]["training"]) if checkpoint else 0, len(results["matrix"])
        if results["complete"]:
            logger.info("%s holds the finished run.", self.output_dir)
        elif learned not in (scored, scored + 1):
            raise UserError(f"cannot resume {self.output_dir}: {scored} tasks are scored, but {learned} are saved")
        elif checkpoint:
            self.model.load_checkpoint(checkpoint.folder)
            results["training"] = checkpoint.about["run"]["training"]
            last = results["training"][-1]
            logger.info("Resuming after task %d of %d.", len(checkpoint.tasks), len(self.tasks))
            if last["world_size"] != get_world_size():
                logger.warning(
                    "The run began on %d ranks with steps of %d samples, and goes on with %d and %d. It will not equal "
                    "an unbroken run.",
                    *(last["world_size"], last["global_batch_size"]),
                    *(get_world_size(), self.run.step_size(get_world_size())),
                )

    def _learn(self, lesson: list[str], curves: Curves) -> dict[str, Any]:
        index, name, started = len(self.model.method.tasks), " + ".join(lesson), time.monotonic()
        shards = [self.datasets.splits["train"][task] for task in lesson]
        current = CurrentTask(name, shards, self.datasets.unlabelled, self.model, self.sources)
        logger.info("Task %d of %d: %s, %d questions", index + 1, len(self.tasks), name, len(current.records))
        if unwritable := self.model.backbone.unwritable({record.target for record in current.records}):
            logger.warning(
                "This backbone cannot write %d of the task's answers, such as %r: they are outside its vocabulary or "
                "longer than model.decoding.max_new_tokens.",
                *(len(unwritable), unwritable[0]),
            )
        seed_everything(self.run.seed, "begin", index)
        for task in lesson:
            self.model.add_task(task)
        records = self.model.method.begin_task(current)
        stages: Stages = {None: records}
        if self.datasets.about["object_groups"] and len(lesson) == 1:  # what mixes tasks mixes their groups too
            stages = by_object_group(records, current.records, stable_hash(self.run.seed, "groups", index))
        figures = Training(self.model, current, self.sources["train"], self.run, curves).run(stages)
        seed_everything(self.run.seed, "end", index)
        report = self.model.method.end_task(current) or {}
        for example in report.get("examples", ()):
            example["thumbnail"] = self.folder.write_thumbnail(current.images[example["image"]])
        for part in shards:
            part.release()

        if self.use_distributed and len(set(gather(self.model.learned_sha256()))) > 1:
            raise UserError(f"the ranks hold different weights or state after task '{name}'")
        figures["trainable_parameters"] += current.fitted_parameters
        figures |= {"router_parameters": current.fitted_parameters, "seconds": round(time.monotonic() - started, 1)}
        logger.info(
            "Learned %s from %d samples in %.0f s: %s trainable parameters, loss per epoch %s (on average %s)",
            *(name, len(records), figures["seconds"], f"{figures['trainable_parameters']:,}"),
            " ".join(f"{loss:.3f}" for loss in figures["epoch_losses"]),
            ", ".join(f"{term} {value:.3g}" for term, value in figures["loss_terms"].items()),
        )
        about = {"task": name, "tasks": lesson, "samples": len(records), "unwritable_answers": len(unwritable)}
        return {**about, **figures, "kept_bytes": self.model.kept_bytes(), **report}
