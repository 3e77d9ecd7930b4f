"""What `verdict.json` holds: how the old tasks and the general questions fared in a `learn` or a `forget`.

It has the list `changes`, the names that got clearly `worse`, and under `skipped` why any test was not scored.
"""

from pathlib import Path

from pydantic import BaseModel

from lavis_cl.storage.files import write_json

FORMAT_VERSION = 1
VERDICT = "verdict.json"


class Change(BaseModel, frozen=True):
    """In percent and in points, on the questions that were asked both before and after."""

    name: str
    """The task or the general set."""
    is_general: bool
    """Whether it is a general set."""
    questions: int
    """How many were asked."""
    before: float
    """The old model's accuracy."""
    after: float
    """The new model's."""
    low: float | None
    """The lower end of the change's paired 95% interval. A test with one image has none."""
    high: float | None
    """Its upper end."""

    @property
    def is_clearly_worse(self) -> bool:
        return self.high is not None and self.high < 0


class Verdict(BaseModel, frozen=True):
    changes: list[Change]
    skipped: dict[str, str]  # why a task or a general set, or a part of it, was not scored

    @property
    def worse(self) -> list[str]:
        return [change.name for change in self.changes if change.is_clearly_worse]

    def write(self, run: Path) -> None:
        write_json(run / VERDICT, {"format_version": FORMAT_VERSION, "worse": self.worse} | self.model_dump())
