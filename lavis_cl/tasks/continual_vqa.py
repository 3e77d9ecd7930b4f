"""Answers a batch of test questions and scores the answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lavis.common.config import Config
from lavis.common.registry import registry
from lavis.tasks.base_task import BaseTask

from lavis_cl.methods.base import Batch
from lavis_cl.metrics.answers import SCORERS
from lavis_cl.models.continual import ContinualModel


@dataclass(frozen=True)
class Prediction:
    """One line of a predictions file: enough to score it again without the model or the data set."""

    id: str
    task: str
    combines: tuple[str, ...]
    image: str
    question: str
    references: tuple[str, ...]
    prediction: str
    expert: str | None  # the task whose expert answered
    score: float


@registry.register_task("continual_vqa")
class ContinualVQATask(BaseTask):
    def __init__(self, scorer: str) -> None:
        super().__init__()
        self.score = SCORERS[scorer]

    @classmethod
    def setup_task(cls, cfg: Config) -> "ContinualVQATask":
        (builder,) = cfg.datasets_cfg
        return cls(registry.get_builder_class(builder).SCORER)

    def valid_step(self, model: ContinualModel, samples: Batch) -> list[Prediction]:
        """The model sees images and questions, and nothing else of the records."""
        answers = model.answer(samples.features, samples.questions)
        return [
            Prediction(
                id=record.id,
                task=record.task,
                combines=record.combines,
                image=record.image,
                question=record.question,
                references=record.answers,
                prediction=answer.text,
                expert=None if answer.expert is None else model.method.tasks[answer.expert],
                score=self.score(answer.text, record.answers),
            )
            for record, answer in zip(samples.records, answers, strict=True)
        ]


def accuracy(predictions: Sequence[Prediction]) -> float:
    """In percent, to two decimals: the published metrics start from entries rounded so."""
    return round(100 * fmean(prediction.score for prediction in predictions), 2)


def routing_accuracy(predictions: Sequence[Prediction]) -> float | None:
    """The percentage answered by their own task's expert, or `None` if the method does not route."""
    if all(prediction.expert is None for prediction in predictions):
        return None
    return round(100 * fmean(prediction.expert == prediction.task for prediction in predictions), 2)
