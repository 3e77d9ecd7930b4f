"""What ZAF and MaDQ share.

A working adapter trains, and its moving average teaches and answers. In the first task the average is a copy of the
working adapter. Each later task starts from the average.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import BELOW_ONE, POSITIVE
from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Step, TaskData
from lavis_cl.methods.vanilla import ADAPTER, Vanilla

AVERAGE = "average"


@dataclass
class MomentumSettings:
    momentum: Annotated[float, TRAINING, BELOW_ONE] = 0.85
    """The share of its old value that the moving average keeps at each update."""
    # The papers update once in each of 12 epochs. Once per epoch in a shorter run would leave most of the old average.
    updates_per_task: Annotated[int, TRAINING, POSITIVE] = 12
    """How many evenly spaced updates the moving average gets in each task."""


class Averaged(Vanilla):
    settings: MomentumSettings
    copies: Sequence[str] = (AVERAGE,)
    answers_with = AVERAGE

    def blend(self, target: str, source: str, keep: float) -> None:
        self.backbone.adapters.blend(target, source, keep)

    def begin_task(self, task: TaskData) -> Sequence[Record]:
        self.blend(ADAPTER, AVERAGE, keep=0)
        return super().begin_task(task)

    def after_step(self, step: Step) -> None:
        """The updates are evenly spaced, and the last follows the last step. In the first task they overwrite."""
        done, due = (n * self.settings.updates_per_task // step.total for n in (step.number - 1, step.number))
        if due > done:
            self.blend(AVERAGE, ADAPTER, keep=0 if self.is_first_task else self.settings.momentum ** (due - done))
