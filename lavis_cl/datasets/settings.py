"""The keys that benchmarks share."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from lavis_cl.metrics.answers import SCORERS
from lavis_cl.metrics.disjoint import PREFIXES
from lavis_cl.settings import require, require_one_of, require_positive


@dataclass
class BuilderSettings:
    data_type: str = "images"  # read by LAVIS's base class
    task_order: Any = None  # a list of tasks, or the name of a published order
    max_train_per_task: int | None = None
    max_test_per_task: int | None = None  # caps the validation split and the compositional tests too
    answers: str = "original"
    answer_prefixes: list[str] = field(default_factory=lambda: list(PREFIXES))
    scorer: str | None = None
    compositional_file: str | None = None
    compositional_images: str | None = None
    encoding: str | None = None  # of the user's own files
    unlabelled: dict[str, Any] = field(default_factory=dict)  # a second data set's `name`, and its keys
    cache_dir: str | None = None
    images_per_shard: int = 2000
    vis_processor: dict[str, Any] = field(default_factory=dict)
    text_processor: dict[str, Any] = field(default_factory=dict)  # for LAVIS's own models

    def __post_init__(self) -> None:
        require_positive(self, "max_train_per_task", "max_test_per_task", "images_per_shard")
        require_one_of(self, answers=["original", "disjoint"])
        if self.scorer is not None:
            require_one_of(self, scorer=SCORERS)
        if isinstance(self.task_order, list):
            self.task_order = [str(task) for task in self.task_order]
            require(len(self.task_order) > 0, "task_order must name at least one task")
            distinct = {task.casefold() for task in self.task_order}
            require(len(distinct) == len(self.task_order), "task_order names a task twice")


@dataclass
class FolderSettings(BuilderSettings):
    root: str = MISSING
    images: str = "images"  # like every other path, relative to `root` unless absolute


@dataclass
class HoldOutSettings(FolderSettings):
    val_fraction: float = 0.1  # of the training images, where the source has no validation split

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.val_fraction < 1, f"val_fraction must be at least 0 and below 1, not {self.val_fraction}")
