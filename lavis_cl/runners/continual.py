"""The loop over tasks: score the bare backbone, then learn, save and score each task in turn."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import Any

import torch

from lavis_cl.backbones.base import Generation
from lavis_cl.backbones.lengths import Cuts
from lavis_cl.datasets.benchmark import Benchmark
from lavis_cl.datasets.identity import training_hashes
from lavis_cl.errors import UserError, error_context
from lavis_cl.methods.base import called_with
from lavis_cl.methods.experts import as_experts
from lavis_cl.metrics.predictions import Prediction
from lavis_cl.metrics.stages import CHECKPOINT, after_task
from lavis_cl.models.continual import ContinualModel, Learned
from lavis_cl.models.devices import device_name, peak_host_gb
from lavis_cl.ranks import barrier, gather, get_world_size, is_first_process
from lavis_cl.runners.batches import BatchSource, batch_sources
from lavis_cl.runners.config import Config
from lavis_cl.runners.provenance import provenance
from lavis_cl.runners.resuming import batch_sizes, carried_on, restore_latest
from lavis_cl.runners.reuse import SpotCheck
from lavis_cl.runners.scoring import Scoring, write_thumbnail
from lavis_cl.runners.snapshots import Snapshots
from lavis_cl.runners.steps import ByGroup, by_object_group
from lavis_cl.runners.task_data import CurrentTask
from lavis_cl.runners.texts import check_training_texts, count_other_cuts, with_answer_limits
from lavis_cl.runners.training import Training
from lavis_cl.runners.validation import Validation
from lavis_cl.seeds import seed_everything, short_hash, stable_hash
from lavis_cl.storage.checkpoint import Checkpoint
from lavis_cl.storage.curves import Curves, TensorBoard, Tracker, WeightsAndBiases
from lavis_cl.storage.journal import Journal
from lavis_cl.storage.results import Results, TrainingLog
from lavis_cl.storage.run_folder import RunFolder
from lavis_cl.storage.stored_run import StoredRun

logger = logging.getLogger(__name__)


class ContinualRunner:
    """Each task gets a new optimiser, and its checkpoint keeps the frozen experts too."""

    def __init__(
        self, config: Config, model: ContinualModel, benchmark: Benchmark, sources: dict[str, BatchSource] | None = None
    ) -> None:
        if model.method.tasks:
            raise UserError("this model has been trained or restored already; build a new model and a new runner")
        benchmark = with_answer_limits(benchmark, config, model.backbone)
        self.config, self.model, self.benchmark = config, model, benchmark
        self.run, self.tasks = config.run, benchmark.tasks
        self.earlier = [task for task in config.base.tasks if task not in self.tasks] if config.base else []
        infos = [*(run.benchmark for run in config.earlier_runs(self.tasks)), benchmark.info]
        model.method.instructions = {task: text for info in infos for task, text in info.instructions.items()}
        lengths = [tokens for info in infos for tokens in info.answer_tokens.values()]
        self._longest_answer = max([*lengths, model.backbone.settings.decoding.max_new_tokens])
        self.task_sets = model.method.task_sets(self.tasks)
        self.folder = RunFolder(config.output_dir)
        self.sources = sources or batch_sources(model, config.image_processors, benchmark.cache_dir, self.run)
        # For those who watch a run, as the contract does.
        self.on_snapshot: Callable[[], None] = lambda: None
        self.on_task_learned: Callable[[], None] = lambda: None
        self._provenance = provenance(config, benchmark, model)
        self._logs: list[TrainingLog] = []
        self._spot_check = SpotCheck(model, self.sources["eval"], benchmark.splits[self.run.eval_split])
        self._continued: dict[str, Learned] = {}  # what the tasks that get more data start from
        logger.info(
            "Device: %s (%s), precision %s, %d rank(s).",
            *(model.device, device_name(model.device), model.backbone_info.precision, get_world_size()),
        )

    def train(self) -> Results:
        """Runs whatever the output folder does not hold yet."""
        stored = self.folder.read_results()
        self._provenance = carried_on(stored, self._provenance, self.folder.path)
        sizes = batch_sizes(self.config, self.model.device, self.folder, self._provenance.run_id)
        for source in self.sources.values():
            source.sizes = sizes
        scoring = Scoring(
            self.model, self.benchmark, self.sources["eval"], self.run, self.folder, self._provenance, stored
        )
        barrier()  # all ranks have seen the same results before one writes to them
        if self.config.base:
            self.model.check_weights(self.config.base)
            if self.run.if_learned == "more":
                self._continued = self._restore_base(self.config.base, keep=())
        results = self._resume(scoring, stored) if stored else self._begin(scoring)
        if not results.complete:
            if self.config.base and not self.model.method.tasks:
                self._restore_base(self.config.base, keep=self.earlier)
            steps = sum(log.steps for log in self._logs) + self._snapshots().steps
            with closing(self._curves(steps)) as curves:
                for index in range(len(results.matrix), len(self.task_sets)):
                    if len(self._logs) == index:  # else it was saved, and only its scores are missing
                        with self.model.backbone.noting_cuts() as cuts:
                            self._learn(self.task_sets[index], curves, cuts)
                    results = self._score(scoring, self.task_sets[index], curves)
        self.folder.drop_progress()
        return results

    def evaluate(self, other: StoredRun | None = None) -> Results:
        """Scores the bare backbone and then `model.checkpoint`.

        `other` is an evaluation with the same settings. If it had the same questions, its zero-shot answers serve.
        """
        checkpoint: Any = self.config.checkpoint
        # Named by what was scored and how, so that one evaluation never replaces a different one.
        variant = short_hash((self._provenance.model_dump(), checkpoint.metadata.model_dump()))
        name = f"task_{len(checkpoint.tasks):02d}_{self.run.eval_split}_{variant}"
        self.folder, trained = RunFolder(self.folder.path / "evaluations" / name), checkpoint.metadata.run
        origin = {"checkpoint": str(checkpoint.folder), "trained": trained, "seed": trained.seed}
        self._provenance = self._provenance.model_copy(update=origin)
        scoring = Scoring(self.model, self.benchmark, self.sources["eval"], self.run, self.folder, self._provenance)
        self.model.check_weights(checkpoint)
        with self.folder.held():
            if other and other.results.data_sha256 == self._provenance.data_sha256:
                scoring.adopt_zero_shot(other)
            else:
                self._score_zero_shot(scoring)
            self.model.restore(checkpoint)
            scoring.row(CHECKPOINT, self.tasks)
            results = self._publish(scoring)
        logger.info("Wrote %s", self.folder.results_file)
        return results

    def _restore_base(self, base: Checkpoint, keep: Collection[str]) -> dict[str, Learned]:
        """Returns what it takes out again. A task that this run revises is learned as the newest."""
        self.model.restore(base)
        return {task: self.model.remove_task(task) for task in reversed(base.tasks) if task not in keep}

    def _begin(self, scoring: Scoring) -> Results:
        # No results.json vouches for the settings yet, so the name of the phase does.
        with error_context("scoring the bare backbone"):
            results = self._score_zero_shot(scoring, self._enter(f"zero_shot_{self._provenance.run_id}"))
            self.folder.drop_progress()
        return results

    def _resume(self, scoring: Scoring, stored: Results) -> Results:
        self._logs = restore_latest(self.model, self.folder, self.run)
        if stored.complete and len(self._logs) == len(stored.matrix):
            logger.info("%s holds the finished run.", self.folder.path)
            return stored
        if self._logs:
            logger.info("Resuming after task %d of %d.", len(self.model.method.tasks), self._total)
        outdated = self.folder.outdated_stages()
        barrier()  # all ranks have read what one may now replace
        if outdated:
            logger.warning("The scorer has been corrected since the run began, so its stored answers are scored again.")
        for stage, predictions in outdated.items():
            scoring.store(stage, predictions)
        if unsaved := len(self._logs) < len(stored.matrix):
            logger.warning(
                "%d tasks were scored, but only %d are saved; the others are learned again.",
                *(len(stored.matrix), len(self._logs)),
            )
            scoring.go_back(len(self._logs))
        return self._publish(scoring) if outdated or unsaved else stored

    def _publish(self, scoring: Scoring) -> Results:
        results = Results.of(self._provenance, scoring.measurements(), self._logs)
        self.folder.write_results(results)
        return results

    def _enter(self, phase: str) -> Journal:
        """Returns the phase's journal, and deletes the work in progress of the earlier phases."""
        self.folder.drop_progress(keep=self.folder.progress(phase))
        return Journal(self.folder.progress(phase), self._provenance.run_id, (Generation, Prediction))

    @property
    def _next_task(self) -> str:
        return f"task_{len(self.model.method.tasks) + 1:02d}"

    @property
    def _total(self) -> int:
        return len(self.earlier) + len(self.tasks)

    def _curves(self, steps: int) -> Curves:
        folder, trackers = self.folder.path, dict[str, Callable[[], Tracker]]()
        if self.run.tensorboard:
            trackers["TensorBoard"] = partial(TensorBoard, folder / "tensorboard", steps)
        if self.run.wandb:
            trackers["Weights & Biases"] = partial(WeightsAndBiases, folder, self.run.wandb, self.config.sections())
        return Curves(trackers, steps)

    def _snapshots(self) -> Snapshots:
        folder = self.folder.progress(self._next_task)
        return Snapshots(folder, self.model, self.run, self._provenance.run_id, self.on_snapshot)

    def _score_zero_shot(self, scoring: Scoring, journal: Journal | None = None) -> Results:
        scoring.zero_shot(journal)
        results = self._publish(scoring)
        logger.info("Zero-shot: mean accuracy %.2f, per task %s", fmean(results.zero_shot), results.zero_shot)
        return results

    def _score(self, scoring: Scoring, tasks: list[str], curves: Curves) -> Results:
        learned, name = self.tasks.index(tasks[-1]) + 1, " + ".join(tasks)
        # The spot check cannot see what other code or other libraries answered before the run was resumed.
        # Machines may differ in those, and all ranks must skip the same questions.
        is_same_code = not any(gather(self._provenance.resumed_code or self._provenance.resumed_with))
        with error_context(f"scoring after task '{name}'"):
            scoring.row(
                after_task(learned),
                self.tasks[:learned],
                self._enter(f"scores_{learned:02d}"),
                self._logs[-1].experts_unchanged and is_same_code,
            )
            results = self._publish(scoring)
        row, routing = results.matrix[-1], results.routing[-1]
        routed = f", routed right {fmean(routing):.2f}" if routing else ""
        logger.info("After %s: mean accuracy %.2f%s, per task %s", name, fmean(row), routed, row)
        curves.record({f"accuracy/{task}": value for task, value in zip(self.tasks, row, strict=False)})
        curves.record({"tasks_so_far/accuracy": fmean(row)})
        return results

    def _learn(self, tasks: list[str], curves: Curves, cuts: Cuts) -> None:
        """Trains on these tasks at once, and saves."""
        index, name, started = len(self.model.method.tasks), " + ".join(tasks), time.monotonic()
        shards = [self.benchmark.splits["train"][task] for task in tasks]
        with error_context(f"preparing task '{name}'"):
            journal, snapshots = self._enter(self._next_task), self._snapshots()
            current = CurrentTask(name, shards, self.benchmark.unlabelled, self.model, self.sources)
            logger.info("Task %d of %d: %s, %d questions", index + 1, self._total, name, len(current.records))
            limit = max(self.benchmark.info.answer_tokens.get(task, 0) for task in tasks)
            texts = check_training_texts(self.model.backbone, current.records, limit)
            self._spot_check.before_task()
            seed_everything(self.run.seed, "begin", name)  # by name, so that a task trains alike wherever it stands
            if index:
                self.model.backbone.adapters.freeze_copies(self.model.backbone.first_task_modules())
            for task in tasks:
                self.model.add_task(task)
                if task in self._continued:
                    as_experts(self.model.method).continue_task(self._continued[task].by_method)
            current.journal = journal
            with called_with(self.model.decoding_up_to(self._longest_answer)):  # old experts may answer here
                records = self.model.method.begin_task(current)
            current.journal = None  # it serves what a restart repeats in the same order, which training is not
        groups: ByGroup = {None: records}
        if self.benchmark.info.object_groups and len(tasks) == 1:  # what mixes tasks mixes their groups too
            groups = by_object_group(records, current.records, stable_hash(self.run.seed, "groups", name))
        validation = Validation(self.model, self.benchmark, self.sources["eval"], tasks)
        run = self.run.for_tasks(tasks)
        trained = Training(self.model, current, self.sources["train"], run, curves, snapshots, validation).run(groups)
        with error_context(f"finishing task '{name}'"):
            seed_everything(self.run.seed, "end", name)
            report = self._finish(current)
            if not (experts_unchanged := self._spot_check.passes()):
                logger.warning("The method sets experts_are_final, but old answers have changed, so none is reused.")
            figures = {
                "tasks": tasks,
                "samples": len(records),
                "unwritable_answers": texts.unwritable,
                "cut_texts": texts.count,
                "other_cut_texts": count_other_cuts(self.model.backbone, cuts.shortened, texts),
                "trainable_parameters": trained.trainable_parameters + current.fitted_parameters,
                "router_parameters": current.fitted_parameters,
                "seconds": round(time.monotonic() - started, 2),
                "device_name": device_name(self.model.device),
                "peak_gpu_gb": self.sources["train"].sizes.peak_gpu_gb,
                "peak_host_gb": peak_host_gb(),
                "experts_unchanged": experts_unchanged,
                "routed_validation": validation.routed_score() if trained.validation else None,
                "kept_bytes": self.model.kept_bytes(),
            }
            self._logs.append(log := trained.model_copy(update=figures).with_report(report))
            if is_first_process():
                self._save()
        for part in shards:
            part.release()
        logger.info(
            "Learned %s from %d samples in %.0f s: %s trainable parameters, loss per epoch %s (on average %s)",
            *(name, log.samples, log.seconds, f"{log.trainable_parameters:,}"),
            " ".join(f"{loss:.3f}" for loss in log.epoch_losses),
            ", ".join(f"{term} {value:.3g}" for term, value in log.loss_terms.items()),
        )
        if log.kept_step:
            logger.info(
                "Kept step %d, with a validation accuracy of %.2f.", log.kept_step, dict(log.validation)[log.kept_step]
            )
        if log.routed_validation is not None:
            logger.info("Through the router, the validation accuracy is %.2f.", log.routed_validation)
        self.on_task_learned()

    def _finish(self, current: CurrentTask) -> dict[str, Any]:
        """Returns the method's report."""
        report = self.model.method.end_task(current) or {}
        for example in report.get("examples", ()):
            example["thumbnail"] = write_thumbnail(self.folder, current.images[example["image"]])
        if get_world_size() > 1 and len(set(gather(self.model.learned_sha256()))) > 1:
            raise UserError("the ranks hold different weights or state")
        return report

    def _save(self) -> None:
        """The earlier tasks' examples stay in the results alone: they grow with the square of the number of tasks."""
        *earlier, last = self._logs
        earlier = [log.with_report({k: v for k, v in log.report.items() if k != "examples"}) for log in earlier]
        for task, part in self.benchmark.splits["train"].items():
            if task in self.model.method.tasks and task not in self.model.trained_hashes:
                hashes = torch.tensor(training_hashes(part.records, part.images))
                earlier_hashes = self._continued[task].hashes if task in self._continued else hashes
                if earlier_hashes is not None:  # or a part of them would pass for all
                    self.model.trained_hashes[task] = torch.cat([earlier_hashes, hashes]).unique()
        folder = Checkpoint.folder_for(self.folder.path, len(self.model.method.tasks))
        self.model.save_checkpoint(folder, self._provenance.record([*earlier, last]))
        if self.run.keep_checkpoints:
            for older in Checkpoint.folders(self.folder.path)[: -self.run.keep_checkpoints]:
                Checkpoint.delete(older)
