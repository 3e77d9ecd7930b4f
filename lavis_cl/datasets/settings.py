"""The keys that benchmarks share."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from lavis_cl.config.paths import user_path
from lavis_cl.config.roles import FREE, RECORDED
from lavis_cl.config.settings import BELOW_ONE, POSITIVE, REQUIRED, one_of, parse_settings, require
from lavis_cl.datasets.files.layout import Layout
from lavis_cl.metrics.disjoint import PREFIXES
from lavis_cl.metrics.scorers import SCORER_NAMES
from lavis_cl.metrics.tally import GENERAL


def cache_folder(setting: str | None) -> Path:
    return user_path(setting or os.environ.get("LAVIS_CL_CACHE", "~/.cache/lavis_cl"))


@dataclass(frozen=True)
class GeneralSettings(Layout):
    """One set of general questions."""

    file: Annotated[str, FREE] = REQUIRED
    """The file of questions."""
    images: Annotated[str | None, FREE] = None
    """Their image folder. By default they are beside the file."""
    scorer: Annotated[str | None, RECORDED, one_of(*SCORER_NAMES)] = None
    """By default, the scorer follows from the questions."""


@dataclass(frozen=True)
class DataSettings:
    data_type: Annotated[str, RECORDED] = "images"
    """Only LAVIS's base class of builders reads it."""
    task_order: Annotated[list[str] | str | None, RECORDED] = None
    """The tasks to learn, as a list or as the name of a published order. By default, all in their usual order, which is
    called `order1`."""
    max_train_per_task: Annotated[int | None, RECORDED, POSITIVE] = None
    """The most training questions of a task. They are the same for every method and seed."""
    max_test_per_task: Annotated[int | None, RECORDED, POSITIVE] = None
    """The most questions of a task's test and validation splits, and of a compositional test."""
    val_fraction: Annotated[float, RECORDED, BELOW_ONE] = 0.1
    """The share of the training images that is held out for validation, where the data has no such split. A run on the
    test split holds them out only under run.auto_length or run.validate_steps."""
    answers: Annotated[str, RECORDED, one_of("original", "disjoint")] = "original"
    """With `disjoint`, answers are rewritten as in UCo-VQA, so that no two tasks share one."""
    answer_prefixes: Annotated[list[str], RECORDED] = field(default_factory=lambda: list(PREFIXES))
    """What the disjoint answers of each task start with."""
    scorer: Annotated[str | None, RECORDED, one_of(*SCORER_NAMES)] = None
    """Takes the place of the benchmark's own scorer."""
    compositional_file: Annotated[str | None, FREE] = None
    """A file of test questions that each need several tasks."""
    compositional_images: Annotated[str | None, FREE] = None
    """Their image folder. By default it is the benchmark's."""
    general_file: Annotated[str | dict[str, Any] | None, FREE] = None
    """A file of test questions that belong to no task, or several by name, each a file or a section of keys."""
    general_images: Annotated[str | None, FREE] = None
    """Their image folder. By default they are beside that file."""
    encoding: Annotated[str | None, RECORDED] = None
    """The code page of your own files, such as `cp1251`. By default it is recognised."""
    ignore_fields: Annotated[list[str], RECORDED] = field(default_factory=list)
    """The fields of your own files that are only notes, although their names say otherwise."""
    unlabelled: Annotated[dict[str, Any], FREE] = field(default_factory=dict)
    """The `name` and the keys of a second data set, for a method that needs one."""
    cache_dir: Annotated[str | None, FREE] = None
    """Where shards and features are kept. By default, `LAVIS_CL_CACHE` or else `~/.cache/lavis_cl`."""
    images_per_shard: Annotated[int, FREE, POSITIVE] = 2000
    """The most images in one tar file."""
    vis_processor: Annotated[dict[str, Any], RECORDED] = field(default_factory=dict)
    """The image processors for `train` and `eval`, as LAVIS names them. The default is a plain resize, since flips and
    crops can make an answer wrong, and turn the feature cache off. A Hugging Face model has its own, for which
    `{eval: {name: unpadded}}` turns model.pad_to_square off."""
    text_processor: Annotated[dict[str, Any], RECORDED] = field(default_factory=dict)
    """The text processors, for LAVIS's own models alone."""

    def __post_init__(self) -> None:
        if isinstance(self.task_order, list):
            require(len(self.task_order) > 0, "task_order must name at least one task")
            distinct = {task.casefold() for task in self.task_order}
            require(len(distinct) == len(self.task_order), "task_order names a task twice")

    @property
    def reads_regions(self) -> bool:
        """Whether the shards hold a detector's region features in place of the images."""
        return False

    def general_sets(self, key: str) -> dict[str, GeneralSettings]:
        """By name. `key` is this section's."""
        given = {GENERAL: self.general_file} if isinstance(self.general_file, str) else self.general_file or {}
        shared = {"images": self.general_images, "ignore_fields": self.ignore_fields}
        sections = {name: own if isinstance(own, dict) else {"file": own} for name, own in given.items() if own}
        return {
            name: parse_settings(GeneralSettings, shared | own, f"{key}.general_file.{name}")
            for name, own in sections.items()
        }

    def inner_sections(self, key: str) -> dict[str, Any]:
        """By dotted key, the checked settings of any sections inside this one, which is `key`."""
        return {}


@dataclass(frozen=True)
class FolderSettings(DataSettings):
    root: Annotated[str, FREE] = REQUIRED
    """The folder of the data. The relative paths of its files start from it."""
    images: Annotated[str, FREE] = "images"
    """The folder of the images."""
    region_files: Annotated[list[str], FREE] = field(default_factory=list)
    """Files of region features, which VL-T5 reads in place of the images: VQACL's `.h5` or the bottom-up `.tsv`. An
    entry goes with the image of the same name or COCO id."""
    skip_missing_images: Annotated[bool, RECORDED] = False
    """Whether questions with a missing image are left out and counted, and not refused."""

    @property
    def reads_regions(self) -> bool:
        return bool(self.region_files)
