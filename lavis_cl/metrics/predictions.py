"""One answered question, and the figures that follow from a list of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

IMAGE_DIGITS = 16


@dataclass(frozen=True, slots=True)
class Prediction:
    """One line of a predictions file: enough to score it again without the model or the data set."""

    id: str
    """The question's id."""
    task: str
    """Its task, or the name of its compositional test."""
    combines: Sequence[str]
    """The tasks that a compositional question needs."""
    group: int | None
    """Its object group in VQACL."""
    image: str
    """The image's name."""
    question: str
    """The question's text."""
    references: Sequence[str]
    """The right answers, which are not normalised."""
    prediction: str
    """What the model wrote."""
    expert: str | None
    """The task whose expert answered."""
    score: float = 0.0
    """From 0 to 1, except for captions."""
    declined: bool | None = None
    """Whether it was left to the bare backbone, by a router that can do so."""
    cut_off: bool = False
    """Whether the model was still writing when it reached its limit of tokens."""
    system: str = ""
    """The system prompt."""
    image_sha256: str = ""
    """The first digits of the image's checksum, since two files may give one name to different images."""

    @property
    def cluster(self) -> tuple[str, ...]:
        """Equal for the questions about one image, or without an image for the turns of one conversation."""
        return (self.image_sha256 or self.image,) if self.image else (self.task, self.id.partition("#turn")[0])


def by_task(predictions: Iterable[Prediction]) -> dict[str, list[Prediction]]:
    groups = defaultdict(list)
    for prediction in predictions:
        groups[prediction.task].append(prediction)
    return dict(groups)


def percent(scores: Iterable[float]) -> float:
    """To two decimals: the published metrics start from entries rounded so."""
    return round(100 * fmean(scores), 2)


def accuracy(predictions: Iterable[Prediction]) -> float:
    return percent(prediction.score for prediction in predictions)


def accuracies(answers: Mapping[str, Sequence[Prediction]]) -> dict[str, float]:
    return {task: accuracy(lines) for task, lines in answers.items()}
