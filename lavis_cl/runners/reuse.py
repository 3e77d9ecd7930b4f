"""Checks a method's promise that its experts are final, before their stored answers are used again."""

from collections.abc import Mapping

from lavis_cl.datasets.records import Sample
from lavis_cl.datasets.shards import ShardSet
from lavis_cl.methods.base import Batch
from lavis_cl.methods.experts import promises_final_experts
from lavis_cl.models.continual import ContinualModel
from lavis_cl.ranks import gather
from lavis_cl.runners.batch_sizes import EVAL
from lavis_cl.runners.batches import BatchSource

QUESTIONS_PER_TASK = 2
Outputs = dict[tuple[int | None, ...], object]  # by the experts that answered a task's questions


class SpotCheck:
    """Asks a few questions of each task that the model has learned, and again after every later task.

    The answers' probabilities must be equal to the last bit, so any change to an expert shows. Outputs are compared
    only where the same experts answered, since a batch that is split in another way rounds differently.
    """

    def __init__(self, model: ContinualModel, source: BatchSource, scored: Mapping[str, ShardSet]) -> None:
        self._model, self._source, self._scored = model, source, scored
        self._latest: dict[str, tuple[Batch, Outputs]] = {}  # by task

    def before_task(self) -> None:
        """Asks the experts that it has not met yet. An earlier run's gets this run's first questions."""
        if not promises_final_experts(self._model.method):
            return
        for task in self._model.method.tasks:
            if task not in self._latest:
                part = self._scored.get(task, next(iter(self._scored.values())))
                records = part.records[: min(QUESTIONS_PER_TASK, self._source.sizes[EVAL])]
                batch = self._source.fetch([Sample(record, part.images[record.image]) for record in records])
                self._latest[task] = batch, self._outputs(task, batch)

    def passes(self) -> bool:
        """Every rank calls it, after the task."""
        is_same = True
        for task, (batch, before) in self._latest.items():
            now = self._outputs(task, batch)
            is_same &= all(now[experts] == before[experts] for experts in now.keys() & before.keys())
            self._latest[task] = batch, now
        return all(gather(is_same))

    def _outputs(self, task: str, batch: Batch) -> Outputs:
        """Through the router, and from the task's own expert if the router chose any other."""
        own = self._model.method.tasks.index(task)
        outputs = self._asked(batch, None)
        if (own,) * len(batch) not in outputs:
            outputs |= self._asked(batch, own)
        return outputs

    def _asked(self, batch: Batch, expert: int | None) -> Outputs:
        with self._model.backbone.recording() as generations:
            answers = self._model.answer(batch.features, batch.questions, expert)
        return {tuple(answer.expert for answer in answers): ([answer.text for answer in answers], generations)}
