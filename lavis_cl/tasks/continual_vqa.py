"""Answers a batch of test questions."""

from lavis.common.registry import registry
from lavis.tasks.base_task import BaseTask

from lavis_cl.methods.base import Batch
from lavis_cl.metrics.predictions import Prediction
from lavis_cl.models.continual import ContinualModel


@registry.register_task("continual_vqa")
class ContinualVQATask(BaseTask):
    def valid_step(self, model: ContinualModel, samples: Batch, expert: int | None = None) -> list[Prediction]:
        """The model sees images and questions, and nothing else of the records. `expert` overrules its router."""
        answers = model.answer(samples.features, samples.questions, expert)
        return [
            Prediction(
                id=record.id,
                task=record.task,
                combines=record.combines,
                group=record.group,
                image=record.image,
                question=record.question,
                references=record.answers,
                prediction=answer.text,
                expert=None if answer.expert is None else model.method.tasks[answer.expert],
            )
            for record, answer in zip(samples.records, answers, strict=True)
        ]
