"""Experience replay (Chaudhry et al., 2019).

By default the buffer has an equal quota per task, as in VQACL, and L = CE(current) + CE(replayed). With `reservoir`
it is filled step by step, and L is the mean CE of both batches together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from lavis_cl.config.roles import TRAINING
from lavis_cl.methods.base import Batch, Loss, Step, TaskData
from lavis_cl.methods.parts.replay import Replay, ReplaySettings
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER


@dataclass
class ERSettings(ReplaySettings):
    reservoir: Annotated[bool, TRAINING] = False
    separate_updates: Annotated[bool, TRAINING] = (
        False  # one on the current batch and then one on the replayed, as in VQACL
    )


@register_method("er")
class ER(Replay):
    Settings = ERSettings
    settings: ERSettings

    def updates(self) -> list[Callable[[Batch], Loss]]:
        if not self.memory:
            return [self.loss]
        return [self.loss, self.replay_loss] if self.settings.separate_updates else [self.joined_loss]

    def replay_loss(self, batch: Batch) -> Loss:
        return Loss(replay=self.answer_loss(ADAPTER, self.recall(batch, same_group=not self.settings.reservoir)))

    def joined_loss(self, batch: Batch) -> Loss:
        both = batch + self.recall(batch, same_group=not self.settings.reservoir)
        losses = both.cross_entropy(self.predict(ADAPTER, both))
        current, replayed = losses[: len(batch)], losses[len(batch) :]
        if self.settings.reservoir:
            return Loss(answer=current.sum() / len(both), replay=replayed.sum() / len(both))
        return Loss(answer=current.mean(), replay=replayed.mean())

    def after_step(self, step: Step) -> None:
        if self.settings.reservoir:
            self.offer(step.records)

    def end_task(self, task: TaskData) -> dict[str, Any]:
        if not self.settings.reservoir:
            self.share_out(task)
        return {}
