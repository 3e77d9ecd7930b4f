"""The keys that benchmarks share."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from omegaconf import MISSING

from lavis_cl.config.roles import FREE, RECORDED
from lavis_cl.config.settings import BELOW_ONE, POSITIVE, one_of, require
from lavis_cl.metrics.disjoint import PREFIXES
from lavis_cl.metrics.scorers import SCORER_NAMES


@dataclass
class BuilderSettings:
    data_type: Annotated[str, RECORDED] = "images"  # read by LAVIS's base class
    task_order: Annotated[Any, RECORDED] = None  # a list of tasks, or the name of a published order
    max_train_per_task: Annotated[int | None, RECORDED, POSITIVE] = None
    max_test_per_task: Annotated[int | None, RECORDED, POSITIVE] = (
        None  # caps the validation split and the compositional tests too
    )
    answers: Annotated[str, RECORDED, one_of("original", "disjoint")] = "original"
    answer_prefixes: Annotated[list[str], RECORDED] = field(default_factory=lambda: list(PREFIXES))
    scorer: Annotated[str | None, RECORDED, one_of(*SCORER_NAMES)] = None
    compositional_file: Annotated[str | None, FREE] = None
    compositional_images: Annotated[str | None, FREE] = None
    general_file: Annotated[str | None, FREE] = None  # questions that belong to no task
    general_images: Annotated[str | None, FREE] = None  # by default they are beside that file
    encoding: Annotated[str | None, RECORDED] = None  # of the user's own files
    unlabelled: Annotated[dict[str, Any], FREE] = field(
        default_factory=dict
    )  # a second data set's `name`, and its keys
    cache_dir: Annotated[str | None, FREE] = None
    images_per_shard: Annotated[int, FREE, POSITIVE] = 2000
    vis_processor: Annotated[dict[str, Any], RECORDED] = field(default_factory=dict)
    text_processor: Annotated[dict[str, Any], RECORDED] = field(default_factory=dict)  # for LAVIS's own models

    def __post_init__(self) -> None:
        if isinstance(self.task_order, list):
            self.task_order = [str(task) for task in self.task_order]
            require(len(self.task_order) > 0, "task_order must name at least one task")
            distinct = {task.casefold() for task in self.task_order}
            require(len(distinct) == len(self.task_order), "task_order names a task twice")


@dataclass
class FolderSettings(BuilderSettings):
    root: Annotated[str, FREE] = MISSING
    images: Annotated[str, FREE] = "images"  # like every other path, relative to `root` unless absolute
    region_files: Annotated[list[str], FREE] = field(default_factory=list)  # read in place of the images
    skip_missing_images: Annotated[bool, RECORDED] = False


@dataclass
class HoldOutSettings(FolderSettings):
    val_fraction: Annotated[float, RECORDED, BELOW_ONE] = (
        0.1  # of the training images, where the source has no validation split
    )
