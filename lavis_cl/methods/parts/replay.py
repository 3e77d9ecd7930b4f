"""What the methods with a replay buffer share.

The buffer is saved in the checkpoint, so checkpoints of these methods hold training images. It is of one of two kinds:

- A quota (`er`, `a_gem`, `vs`, `vqacl`) is filled after each task, with equal shares for the tasks and their object
  groups. It is replayed from the second task on.
- A reservoir (`der`, `derpp`, `cls_er`, and `er` on request) is filled after each step, and replayed from the second
  step on. A sample gets a new chance in every epoch, so it can be held twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from torch import Tensor

from lavis_cl.backbones.base import Backbone
from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import POSITIVE
from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Batch, Kept, TaskData
from lavis_cl.methods.parts.memory import Item, Memory
from lavis_cl.methods.vanilla import Vanilla
from lavis_cl.seeds import draws


@dataclass
class ReplaySettings:
    memory_size: Annotated[int, TRAINING, POSITIVE] = 5000
    """How many samples are kept for replay, over all tasks."""
    replay_ratio: Annotated[float, TRAINING, POSITIVE] = 1.0
    """How many samples are replayed for each sample of the current task."""


class Replay(Vanilla):
    """A subclass fills the buffer with `add_to_reservoir` after each step, or with `add_by_quota` after each task."""

    settings: ReplaySettings

    def __init__(self, backbone: Backbone, settings: ReplaySettings) -> None:
        super().__init__(backbone, settings)
        self.memory = Memory(settings.memory_size)

    def add_to_reservoir(self, records: Sequence[Record], tensors: Sequence[dict[str, Tensor]] | None = None) -> None:
        for record, stored in zip(records, tensors or [{} for _ in records], strict=True):
            self.memory.add_to_reservoir(Item(self.task.sample(record), stored))

    def add_by_quota(self, task: TaskData) -> None:
        self.memory.add_by_quota([task.sample(record) for record in task.records], len(self.tasks))

    def draw(self, batch: Batch, same_group: bool = False) -> tuple[list[Item], float]:
        """The items that go with `batch`, and the weight for a mean over them. They are drawn for the whole step.

        VQACL replays the object group that is being learned.
        """
        groups = {record.group for record in batch.step or batch.records}
        pool = self.memory.of_groups(groups) if same_group else self.memory.items
        return draws(len(batch)).sample(pool, self.settings.replay_ratio)

    def replay_batch(self, batch: Batch, same_group: bool = False) -> tuple[Batch, float]:
        """`draw`, as a batch."""
        items, weight = self.draw(batch, same_group)
        return self.task.load([item.sample for item in items]), weight

    def replayed_share(self, batch: Batch) -> float:
        """Of all the samples of the step, for a method that takes one mean over the current and the replayed ones."""
        step = draws(len(batch))
        replayed = step.sample_size(len(self.memory), self.settings.replay_ratio)
        return replayed / (step.share.total + replayed)

    def export_state(self) -> dict[str, Any]:
        return self.memory.export_state()

    def restore_state(self, state: dict[str, Any]) -> None:
        self.memory.restore_state(state)

    def kept(self) -> Kept:
        return self.memory.kept()
