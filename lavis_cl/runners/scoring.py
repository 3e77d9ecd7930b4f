"""Has the model answer the held-out questions, one stage at a time, and keeps the run's results up to date."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from lavis.common.dist_utils import is_main_process

from lavis_cl.datasets.base import Benchmark
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.shards import ShardSet, StoredImage
from lavis_cl.files import require_checksum
from lavis_cl.metrics import tally
from lavis_cl.metrics.predictions import Prediction, by_task
from lavis_cl.models.continual import ContinualModel
from lavis_cl.runners.batches import BatchSource, Images, chunks
from lavis_cl.runners.devices import gather
from lavis_cl.runners.journal import Journal
from lavis_cl.runners.run_folder import RunFolder
from lavis_cl.runners.settings import RunSettings
from lavis_cl.seeds import seed_everything, stable_hash
from lavis_cl.tasks.continual_vqa import ContinualVQATask

WRONG_ANSWERS_PER_TASK = 4
_Key = tuple[str, str, str | None]  # task, question id and expert
logger = logging.getLogger(__name__)


def shuffle_images(images: Mapping[str, StoredImage]) -> dict[str, StoredImage]:
    """Gives every name another name's image."""
    names = sorted(images, key=partial(stable_hash, "shuffle"))
    return {name: images[names[index - 1]] for index, name in enumerate(names)}


class Scoring:
    """`results` starts as the description of a run, or as what an interrupted one had stored."""

    def __init__(
        self,
        model: ContinualModel,
        task: ContinualVQATask,
        benchmark: Benchmark,
        source: BatchSource,
        run: RunSettings,
        folder: RunFolder,
        results: dict[str, Any],
    ) -> None:
        self.results = results
        self._model, self._task, self._source, self._run, self._folder = model, task, source, run, folder
        self._shards = {name: benchmark.splits[run.eval_split][name] for name in results["tasks"]}
        self._compositional = benchmark.splits.get(tally.COMPOSITIONAL, {})
        self._stages = {stage: folder.predictions(stage) for stage in results.get("stages", ())}
        self._journal: Journal | None = None
        for stage in self._stages:
            recorded = results["stages_sha256"][stage]
            require_checksum(folder.predictions_file(stage), folder.predictions_sha256(stage), recorded)

    def zero_shot(self, journal: Journal | None = None) -> None:
        self._journal = journal
        self.results["cut_questions"] = self._count_cut()
        self._predict(tally.ZERO_SHOT, self._shards)
        self._predict(tally.COMPOSITIONAL_ZERO_SHOT, self._compositional)
        self._publish()

    def row(self, stage: str, tasks: Sequence[str], journal: Journal | None = None) -> None:
        """Scores `tasks`. When they are all there are, the measurements of the finished model follow."""
        self._journal = journal
        self._predict(stage, {name: self._shards[name] for name in tasks})
        if len(tasks) == len(self._shards):
            self._predict(tally.COMPOSITIONAL, self._compositional)
            if self._run.shuffled_control:
                self._predict(tally.SHUFFLED, self._shards, shuffled=True)
            if self._run.score_experts and self._model.method.has_experts:
                for expert in range(len(self._model.method.tasks)):
                    self._predict(tally.by_expert(expert), self._shards, expert=expert)
                    self._predict(tally.compositional_by_expert(expert), self._compositional, expert=expert)
            self.results["wrong_answers"] = self._wrong_answers(self._stages[stage])
        self._publish()

    def go_back(self, rows: int) -> None:
        """Forgets all but the first `rows` rows of the matrix."""
        for stage in [*filter(tally.is_row, self._stages)][rows:]:
            del self._stages[stage]
        del self.results["training"][rows:]
        self._publish()

    def _predict(
        self, stage: str, shards: Mapping[str, ShardSet], shuffled: bool = False, expert: int | None = None
    ) -> None:
        """Answers what no earlier stage has answered. Tasks share batches, unless each has images of its own."""
        seed_everything(self._run.seed, "score", stage)
        is_plain = not shuffled and shards is not self._compositional
        predictions = []
        for parts in [list(shards.values())] if is_plain else [[part] for part in shards.values()]:
            images = {name: image for part in parts for name, image in part.images.items()}
            records = [r for part in parts for r in part.records if set(r.combines) <= set(self._shards)]
            known = self._known_answers() if is_plain else {}
            predictions += self._answer(stage, shuffle_images(images) if shuffled else images, records, expert, known)
        if predictions:
            self._stages[stage] = tally.score_stage(stage, predictions, self.results)
            self._folder.write_predictions(stage, self._stages[stage])
            if is_main_process():
                self.results.setdefault("stages_sha256", {})[stage] = self._folder.predictions_sha256(stage)

    def _answer(
        self,
        stage: str,
        images: Images,
        records: Sequence[Record],
        expert: int | None,
        known: Mapping[_Key, Prediction],
    ) -> list[Prediction]:
        experts = self._final_experts(records, expert)
        found = [known.get((record.task, record.id, name)) for record, name in zip(records, experts, strict=True)]
        rows = [row for row, prediction in enumerate(found) if prediction is None]
        rows.sort(key=lambda row: (experts[row] or "", len(records[row].question)))  # whole batches, little padding
        step = partial(self._task.valid_step, self._model, expert=expert)
        answered = self._source.map(step, images, [records[row] for row in rows], stage, self._journal)
        new = dict(zip(rows, answered, strict=True))
        return [prediction or new[row] for row, prediction in enumerate(found)]

    @torch.no_grad()
    def _final_experts(self, records: Sequence[Record], expert: int | None) -> Sequence[str | None]:
        """Which expert will answer each record, if the method promises that an expert's answers never change."""
        method = self._model.method
        if not method.tasks or not vars(type(method)).get("experts_are_final"):
            return [None] * len(records)
        if expert is not None:
            return [method.tasks[expert]] * len(records)
        batches = chunks([record.question for record in records], self._run.batch_size_eval)
        routes = [route for questions in batches for route in method.route(questions)]
        return [method.tasks[route] for route in gather(routes)[0]]  # GPUs may round differently, and ranks must agree

    def _known_answers(self) -> dict[_Key, Prediction]:
        rows = (lines for stage, lines in self._stages.items() if tally.is_row(stage))
        return {(p.task, p.id, p.expert): p for lines in rows for p in lines if p.expert is not None}

    def _count_cut(self) -> int:
        backbone, parts = self._model.backbone, [*self._shards.values(), *self._compositional.values()]
        if count := backbone.count_cut(backbone.prompt(record.question) for part in parts for record in part.records):
            logger.warning("%d scored questions are longer than model.max_text_tokens, and are cut.", count)
        return count

    def _wrong_answers(self, predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
        return [
            {"task": task, "id": p.id, "thumbnail": self._folder.write_thumbnail(self._shards[task].images[p.image])}
            for task, lines in by_task(predictions).items()
            for p in [p for p in lines if p.score == 0][:WRONG_ANSWERS_PER_TASK]
        ]

    def _publish(self) -> None:
        self.results |= tally.tally(self._stages, self.results)
        self._folder.write_results(self.results)
