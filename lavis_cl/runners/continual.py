"""The loop over tasks: score the bare backbone, then learn, save and score each task in turn."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from statistics import fmean
from typing import Any

import torch
from lavis.common.dist_utils import get_world_size, is_main_process
from lavis.common.registry import registry
from lavis.runners.runner_base import RunnerBase

from lavis_cl.datasets.base import Benchmark
from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError, located
from lavis_cl.metrics.tally import CHECKPOINT, after_task
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.models.continual import ContinualModel
from lavis_cl.runners.batches import BatchSource
from lavis_cl.runners.config import ContinualConfig
from lavis_cl.runners.curves import Curves
from lavis_cl.runners.devices import barrier, gather
from lavis_cl.runners.journal import Journal
from lavis_cl.runners.provenance import provenance
from lavis_cl.runners.run_folder import RunFolder
from lavis_cl.runners.scoring import Scoring
from lavis_cl.runners.snapshots import Snapshots
from lavis_cl.runners.steps import Stages, by_object_group
from lavis_cl.runners.task_data import CurrentTask
from lavis_cl.runners.training import Training
from lavis_cl.seeds import seed_everything, short_hash, stable_hash
from lavis_cl.tasks.continual_vqa import ContinualVQATask

_KEPT_WITH_CHECKPOINT = (
    *("benchmark", "seed", "config", "data_sha256", "data_root", "method_file_sha256", "continued_from"),
    *("backbone", "versions"),
)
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
        self.earlier = cfg.base.tasks if cfg.base else []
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
        stored, new_id = self.folder.read_results(), short_hash(self.about)
        scoring = self._scoring(self.folder, stored or self.about | {"run_id": new_id, "training": []})
        self._run_id: str | None = scoring.results.get("run_id")
        barrier()  # all ranks have seen the same results before one writes to them
        results = scoring.results
        if self.config.base:
            self.model.check_checkpoint(self.config.base)
        if stored:
            self._resume(scoring)
        else:  # no results.json vouches for the settings yet, so the folder's name does
            with located("scoring the bare backbone"):
                self._score_zero_shot(scoring, self._enter(f"zero_shot_{new_id}"))
                self.folder.drop_progress()
        if self.config.base and not self.model.method.tasks and not results["complete"]:
            self.model.restore(self.config.base)

        steps = sum(task["steps"] for task in results["training"]) + self._snapshots().steps
        with closing(Curves(self.output_dir / "tensorboard" if self.run.tensorboard else None, steps)) as curves:
            for lesson in self.lessons[len(results["matrix"]) :]:
                learned, name = self.tasks.index(lesson[-1]) + 1, " + ".join(lesson)
                if len(self.model.method.tasks) < len(self.earlier) + learned:
                    self._learn(lesson, curves, results)
                results["kept_bytes"] = results["training"][-1]["kept_bytes"]
                with located(f"scoring after task '{name}'"):
                    scoring.row(after_task(learned), self.tasks[:learned], self._enter(f"scores_{learned:02d}"))
                row, routing = results["matrix"][-1], results["routing"][-1]
                routed = f", routed right {fmean(routing):.2f}" if routing else ""
                logger.info("After %s: mean accuracy %.2f%s, per task %s", name, fmean(row), routed, row)
                curves.record({f"accuracy/{task}": value for task, value in zip(self.tasks, row, strict=False)})
                curves.record({"tasks_so_far/accuracy": fmean(row)})
        self.folder.drop_progress()
        return results

    def evaluate(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Scores the bare backbone and then the checkpoint."""
        # Named by what was scored and how, so that one evaluation never replaces a different one.
        variant = short_hash((self.about, checkpoint.about))
        name = f"task_{len(checkpoint.tasks):02d}_{self.run.eval_split}_{variant}"
        folder = RunFolder(self.output_dir / "evaluations" / name)
        trained = checkpoint.about["run"]
        origin = {"checkpoint": str(checkpoint.folder), "trained": trained, "seed": trained["seed"]}
        scoring = self._scoring(folder, self.about | origin)
        self.model.check_checkpoint(checkpoint)
        with folder.held():
            self._score_zero_shot(scoring)
            self.model.restore(checkpoint)
            scoring.row(CHECKPOINT, self.tasks)
        logger.info("Wrote %s", folder.results_file)
        return scoring.results

    def _scoring(self, folder: RunFolder, results: dict[str, Any]) -> Scoring:
        return Scoring(self.model, self.task, self.datasets, self.sources["eval"], self.run, folder, results)

    def _enter(self, phase: str) -> Journal:
        """Returns the phase's journal, and deletes the work in progress of the earlier phases."""
        self.folder.drop_progress(keep=self.folder.progress(phase))
        return Journal(self.folder.progress(phase), self._run_id)

    @property
    def _next_task(self) -> str:
        return f"task_{len(self.model.method.tasks) + 1:02d}"

    @property
    def _total(self) -> int:
        return len(self.earlier) + len(self.tasks)

    def _snapshots(self) -> Snapshots:
        return Snapshots(self.folder.progress(self._next_task), self.model, self.run, self._run_id)

    def _score_zero_shot(self, scoring: Scoring, journal: Journal | None = None) -> None:
        scoring.zero_shot(journal)
        row = scoring.results["zero_shot"]
        logger.info("Zero-shot: mean accuracy %.2f, per task %s", fmean(row), row)

    def _resume(self, scoring: Scoring) -> None:
        results = scoring.results
        if results["backbone"] != self.about["backbone"]:
            raise UserError(f"{self.output_dir} holds a run with other backbone weights or another precision")
        try:
            if checkpoint := Checkpoint.latest(self.output_dir):
                checkpoint.check_belongs(self.folder)
                self.model.restore(checkpoint)
        except UserError as error:
            raise UserError(f"{error}; delete that checkpoint's folder to go back to the one before") from None
        learned, scored = len(checkpoint.about["run"]["training"]) if checkpoint else 0, len(results["matrix"])
        if results["complete"] and learned == scored:
            logger.info("%s holds the finished run.", self.output_dir)
            return
        results |= {key: self.about[key] for key in ("config", "data_root")}  # the data may have moved
        if (versions := self.about["versions"]) not in [results["versions"], *results.get("resumed_with", ())]:
            results["resumed_with"] = [*results.get("resumed_with", ()), versions]
            logger.warning("The run began with %s, and goes on with %s.", results["versions"], versions)
        if learned > scored + 1:
            raise UserError(f"cannot resume {self.output_dir}: {scored} tasks are scored, but {learned} are saved")
        if learned < scored:
            logger.warning(
                "%d tasks were scored, but only %d are saved; the others are learned again.", scored, learned
            )
            scoring.go_back(learned)
        if checkpoint:
            results["training"] += checkpoint.about["run"]["training"][len(results["training"]) :]
            last = results["training"][-1]
            logger.info("Resuming after task %d of %d.", len(checkpoint.tasks), self._total)
            if last["world_size"] != get_world_size():
                logger.warning(
                    "The run began on %d ranks with steps of %d samples, and goes on with %d and %d. It is no longer "
                    "bit-exact.",
                    *(last["world_size"], last["global_batch_size"]),
                    *(get_world_size(), self.run.step_size(get_world_size())),
                )

    def _learn(self, lesson: list[str], curves: Curves, results: dict[str, Any]) -> None:
        """Trains and saves, and adds the task's entry to `results["training"]`."""
        index, name, started = len(self.model.method.tasks), " + ".join(lesson), time.monotonic()
        shards = [self.datasets.splits["train"][task] for task in lesson]
        with located(f"preparing task '{name}'"):
            journal, snapshots = self._enter(self._next_task), self._snapshots()
            current = CurrentTask(name, shards, self.datasets.unlabelled, self.model, self.sources)
            logger.info("Task %d of %d: %s, %d questions", index + 1, self._total, name, len(current.records))
            entry: dict[str, Any] = {"task": name, "tasks": lesson, **self._check_texts(current.records)}
            seed_everything(self.run.seed, "begin", index)
            for task in lesson:
                self.model.add_task(task)
            current.journal = journal
            records = self.model.method.begin_task(current)
            current.journal = None  # it serves what a restart repeats in the same order, which training is not
        stages: Stages = {None: records}
        if self.datasets.about["object_groups"] and len(lesson) == 1:  # what mixes tasks mixes their groups too
            stages = by_object_group(records, current.records, stable_hash(self.run.seed, "groups", index))

        entry |= Training(self.model, current, self.sources["train"], self.run, curves, snapshots).run(stages)
        with located(f"finishing task '{name}'"):
            seed_everything(self.run.seed, "end", index)
            report = self._finish(current)
            entry["trainable_parameters"] += current.fitted_parameters
            entry |= {"samples": len(records), "router_parameters": current.fitted_parameters}
            entry |= {"seconds": round(time.monotonic() - started, 1), "kept_bytes": self.model.kept_bytes()}
            results["training"].append(entry | report)
            if is_main_process():
                self._save(results)
        for part in shards:
            part.release()
        logger.info(
            "Learned %s from %d samples in %.0f s: %s trainable parameters, loss per epoch %s (on average %s)",
            *(name, len(records), entry["seconds"], f"{entry['trainable_parameters']:,}"),
            " ".join(f"{loss:.3f}" for loss in entry["epoch_losses"]),
            ", ".join(f"{term} {value:.3g}" for term, value in entry["loss_terms"].items()),
        )

    def _check_texts(self, records: Sequence[Record]) -> dict[str, int]:
        backbone = self.model.backbone
        if unwritable := backbone.unwritable({record.target for record in records}):
            logger.warning(
                "This backbone cannot write %d of the task's answers, such as %r: they are outside its vocabulary or "
                "longer than model.decoding.max_new_tokens.",
                *(len(unwritable), unwritable[0]),
            )
        if cut := backbone.count_cut(text for r in records for text in (backbone.prompt(r.question), r.target)):
            logger.warning("%d of the task's texts are longer than model.max_text_tokens, and are cut.", cut)
        return {"unwritable_answers": len(unwritable), "cut_texts": cut}

    def _finish(self, current: CurrentTask) -> dict[str, Any]:
        """Returns the method's report."""
        report = self.model.method.end_task(current) or {}
        for example in report.get("examples", ()):
            example["thumbnail"] = self.folder.write_thumbnail(current.images[example["image"]])
        if self.use_distributed and len(set(gather(self.model.learned_sha256()))) > 1:
            raise UserError("the ranks hold different weights or state")
        return report

    def _save(self, results: dict[str, Any]) -> None:
        """The earlier tasks' examples stay in the results alone: they grow with the square of the number of tasks."""
        *earlier, last = results["training"]
        earlier = [{key: value for key, value in entry.items() if key != "examples"} for entry in earlier]
        run = {key: (self.about | results)[key] for key in _KEPT_WITH_CHECKPOINT} | {"training": [*earlier, last]}
        self.model.save_checkpoint(Checkpoint.folder_for(self.output_dir, len(self.model.method.tasks)), run)
        if self.run.keep_checkpoints:
            for folder in Checkpoint.folders(self.output_dir)[: -self.run.keep_checkpoints]:
                Checkpoint.delete(folder)
