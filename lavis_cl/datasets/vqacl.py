"""VQACL (Zhang et al., CVPR 2023): VQA v2 in ten tasks by question type, on Karpathy's split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from lavis_cl.config.roles import FREE, RECORDED
from lavis_cl.config.settings import one_of, require
from lavis_cl.datasets.readers import SourceQuestion
from lavis_cl.datasets.readers.vqa import read_partition
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.selection import SPLITS, Selection
from lavis_cl.datasets.vqa_base import SOURCE_NAMES, VQABuilder, VQASettings
from lavis_cl.datasets.vqa_types import VQACL_TYPES, vqacl_task
from lavis_cl.errors import UserError
from lavis_cl.metrics.tally import COMPOSITIONAL

# object group -> COCO category ids
_GROUPS = {
    1: (1, 2, 6, 15, 18, 31, 36, 42, 48, 49, 55, 58, 59, 64, 70, 73),
    2: (9, 12, 13, 19, 22, 23, 24, 28, 32, 41, 47, 50, 53, 54, 77, 78),
    3: (0, 3, 4, 5, 8, 14, 20, 25, 34, 39, 60, 65, 67, 68, 71, 79),
    4: (10, 16, 26, 29, 35, 38, 40, 43, 44, 57, 61, 66, 69, 72, 75, 76),
    5: (7, 11, 17, 21, 27, 30, 33, 37, 45, 46, 51, 52, 56, 62, 63, 74),
}
_GROUP_OF = {category: group for group, categories in _GROUPS.items() for category in categories}
_NOVEL_TASKS = ("location", "count", "action", "color", "type", "subcategory")  # those that VQACL's own figure averages
_TRAIN_COUNTS = (131478, 12580, 160179, 25211, 62156, 33633, 50872, 23932, 31594, 5868)
_TEST_COUNTS = (5628, 611, 7194, 1100, 2658, 1373, 2192, 1089, 1416, 200)


@dataclass
class VQACLSettings(VQASettings):
    source: Annotated[str, RECORDED, one_of("auto", "partitions", *SOURCE_NAMES)] = "auto"
    image_filter: Annotated[bool, RECORDED] = True
    partitions: Annotated[str, FREE] = "Partition_Q"
    object_groups: Annotated[bool, RECORDED] = False
    novel_group: Annotated[int | None, RECORDED, one_of(*_GROUPS)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        uses_groups = self.object_groups or self.novel_group
        require(self.image_filter or not uses_groups, "image_filter must be true: other images are in no object group")


class VQACLBuilder(VQABuilder):
    NAME = "vqacl"
    TASKS = tuple(VQACL_TYPES)
    Settings = VQACLSettings
    PUBLISHED_COUNTS: ClassVar = {
        "train": dict(zip(TASKS, _TRAIN_COUNTS, strict=True)),
        "test": dict(zip(TASKS, _TEST_COUNTS, strict=True)),
        COMPOSITIONAL: {"coco_gqa": 41981},
    }

    def find_source(self) -> str:
        return "partitions" if self.find(self.settings.partitions) else super().find_source()

    def read_records(self) -> Iterator[tuple[str, Record]]:
        novel = self.settings.novel_group
        for split, task, source in self._questions():
            if task and self.passes_filter(source):
                group = _GROUP_OF[self.categories[source.image_id]] if novel or self.settings.object_groups else None
                if not (novel and group == novel and split == "train" and task != self.tasks[0]):
                    yield split, source.as_record(task, group, self.category(source))

    def _questions(self) -> Iterator[tuple[str, str | None, SourceQuestion]]:
        if self.source != "partitions":
            for split, source in self.read_karpathy_questions():
                yield split, vqacl_task(source.kind, source.question), source
            return
        folder = self.need(self.settings.partitions)
        for split, task in ((split, task) for split in SPLITS for task in self.tasks):
            if (path := self.watch(folder / f"karpathy_{split}_q_{task}.json")).exists():
                yield from ((split, task, source) for source in read_partition(path))

    def check(self, chosen: Selection, splits: Sequence[str]) -> None:
        super().check(chosen, splits)
        for task in self.tasks[1:] if (novel := self.settings.novel_group) else ():
            if len({record.group == novel for record in chosen.records[chosen.eval_split, task]}) < 2:
                raise UserError(
                    f"task '{task}' needs {chosen.eval_split} questions both inside and outside object group {novel}"
                )

    def conditions(self) -> dict[str, Any]:
        novel = self.settings.novel_group
        return super().conditions() | {"novel_group": novel, "task_order[0]": novel and self.tasks[0]}

    def describe(self) -> dict[str, Any]:
        is_official, novel = self.source == "partitions", self.settings.novel_group
        notes = [
            "VQACL's official partitions."
            if is_official
            else f"VQACL's tasks, reconstructed from {SOURCE_NAMES[self.source]}.",
            "" if self.settings.image_filter else "VQACL's image filter is off.",
            "Each task's object groups are learned one after another." if self.settings.object_groups else "",
            f"Only the first task trains on object group {novel}." if novel else "",
            "COCO-GQA is our reconstruction." if self.settings.coco_gqa_files else "",
        ]
        return {
            "note": " ".join(filter(None, notes)),
            "reconstruction": not is_official,
            "object_groups": self.settings.object_groups,
            "novel_composition": novel
            and {"group": novel, "first_task": self.tasks[0], "reported_tasks": _NOVEL_TASKS},
        }
