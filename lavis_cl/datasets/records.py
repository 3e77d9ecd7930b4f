"""One question with its answers, the unit that every layer passes around."""

from collections import Counter
from dataclasses import dataclass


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

    def ranked_answers(self) -> list[str]:
        """The distinct answers, most frequent first. Ties keep the order of the file."""
        return [answer for answer, _ in Counter(self.answers).most_common()]

    @property
    def target(self) -> str:
        """The answer to train on."""
        return self.ranked_answers()[0]
