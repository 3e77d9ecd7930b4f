"""A snapshot: the state of a task's training after some step.

It is laid out like a checkpoint, in `progress/task_NN/step_N/`. It also has the optimiser's moments, each rank's
`random` state and the `position` in training, and with run.keep_best_step the best step under `best/`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field

from lavis_cl.storage import migrations
from lavis_cl.storage.state import SavedState, StateMetadata


@dataclass
class Position:
    """How far a task's training has come. The order of samples and the learning rate follow from it."""

    records_sha256: str
    step_size: int
    steps: int = 0
    epoch_totals: list[float] = field(default_factory=list)  # of the loss
    term_totals: dict[str, float] = field(default_factory=dict)
    loss_totals: list[float] = field(default_factory=list)  # of each stretch of the loss curve
    validation: list[tuple[int, float]] = field(default_factory=list)  # steps and scores


class SnapshotMetadata(StateMetadata, frozen=True):
    position: Position
    random: list[dict[str, Any]]  # each rank's generators
    run_id: str | None = None
    from_earlier_release: bool = Field(default=False, exclude=True)  # whose rules may have chosen other samples


class Snapshot(SavedState[SnapshotMetadata]):
    Metadata = SnapshotMetadata
    migrated = staticmethod(migrations.snapshot)

    @staticmethod
    def folder_for(phase: Path, steps: int) -> Path:
        return phase / f"step_{steps:09d}"

    @classmethod
    def folders(cls, phase: Path) -> list[Path]:
        """The oldest first."""
        return sorted(filter(cls.is_in, phase.glob(f"step_{'[0-9]' * 9}")))
