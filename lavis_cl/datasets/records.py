"""One question with its answers, the unit that every layer passes around."""

import random
from collections import Counter
from dataclasses import dataclass, replace
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    image: str  # the image's name within its data set
    question: str
    answers: tuple[str, ...]
    task: str
    combines: tuple[str, ...] = ()  # for a compositional question, the tasks whose skills it needs
    group: int | None = None  # VQACL's object group of the image, where a run uses them
    generated: bool = False  # written by a method, not taken from the data set
    category: int | None = None  # the image's COCO category, where VQACL's map of them is read
    drawn: tuple[str, float] | None = None  # the target and its weight, after `with_drawn_target`

    def ranked_answers(self) -> list[str]:
        """The distinct answers, most frequent first. Ties keep the order of the file."""
        return [answer for answer, _ in self._votes().most_common()]

    def _votes(self) -> Counter[str]:
        """Without the blank ones. Only a stored run's normalised votes can all be blank."""
        return Counter([answer for answer in self.answers if answer.strip()] or self.answers)

    @property
    def target(self) -> str:
        """The answer to train on."""
        return self.drawn[0] if self.drawn else self.ranked_answers()[0]

    @property
    def weight(self) -> float:
        """Of its cross-entropy."""
        return self.drawn[1] if self.drawn else 1.0

    def with_drawn_target(self) -> "Record":
        """VQACL's rule: an answer is drawn in proportion to its VQA score, which then weights its loss."""
        votes = self._votes()
        scores = {answer: min(1.0, 0.3 * n) if len(self.answers) == 10 else 1.0 for answer, n in votes.items()}
        return replace(self, drawn=random.choices(list(scores.items()), list(scores.values()))[0]) if scores else self


class ImageFile(Protocol):
    @property
    def sha256(self) -> str: ...

    def read(self) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Sample:
    """A record with its image, which makes sense outside its own task."""

    record: Record
    image: ImageFile
