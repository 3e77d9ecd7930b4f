"""VQACL (Zhang et al., CVPR 2023): VQA v2 in ten tasks by question type, on Karpathy's split.

The tasks are `recognition`, `location`, `judge`, `commonsense`, `count`, `action`, `color`, `type`, `subcategory` and
`causal`. Beside COCO's images, `root` needs these, which the README of `zhangxi1997/VQACL` leads to:

- `Partition_Q/karpathy_{train,val,test}_q_<task>.json`, the official tasks.
- `ImgId_cate_map.json`. VQACL drops every image whose category id is 80 or more, and counts its questions after that.
- `features/{train,val}2014_obj36.h5`, for VL-T5 alone.

Without the partitions, we sort VQA v2's questions ourselves, which is a reconstruction. Questions of the type `how`
belong to no task. A `judge` question moves to `action` if its first 13 characters contain " men" or " woman", a rule
that fits the official test file.

With `novel_group=3`, only the first task trains on the images of object group 3. Each later task then has a *novel*
accuracy on that group, and a *seen* accuracy on the rest. VQACL's own protocol also has `object_groups=true`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar

from lavis_cl.config.roles import FREE, RECORDED
from lavis_cl.config.settings import one_of, require
from lavis_cl.datasets.benchmarks.official_files import SourceQuestion
from lavis_cl.datasets.benchmarks.vqa_files import read_partition
from lavis_cl.datasets.benchmarks.vqa_types import VQACL_TYPES, vqacl_task
from lavis_cl.datasets.benchmarks.vqa_v2 import SOURCE_NAMES, VQAReader, VQASettings
from lavis_cl.datasets.reading import SPLITS, Data
from lavis_cl.datasets.records import Record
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


@dataclass(frozen=True)
class VQACLSettings(VQASettings):
    source: Annotated[str, RECORDED, one_of("auto", "partitions", *SOURCE_NAMES)] = "auto"
    image_filter: Annotated[bool, RECORDED] = True
    partitions: Annotated[str, FREE] = "Partition_Q"
    """The folder of VQACL's official partitions."""
    object_groups: Annotated[bool, RECORDED] = False
    """Whether the five object groups of each task are learned one after another, as in VQACL."""
    novel_group: Annotated[int | None, RECORDED, one_of(*_GROUPS)] = None
    """The object group that only the first task trains on, for the test of novel compositions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        uses_groups = self.object_groups or self.novel_group
        require(self.image_filter or not uses_groups, "image_filter must be true: other images are in no object group")


class VQACL(VQAReader):
    Settings = VQACLSettings
    PUBLISHED_COUNTS: ClassVar = {
        "train": dict(zip(VQACL_TYPES, _TRAIN_COUNTS, strict=True)),
        "test": dict(zip(VQACL_TYPES, _TEST_COUNTS, strict=True)),
        COMPOSITIONAL: {"coco_gqa": 41981},
    }

    @property
    def _partition_names(self) -> list[str]:
        """VQACL's code, and work that builds on it, also give the folder two other names."""
        name = self.settings.partitions
        return [name, f"{name}_V2", f"{name}_v2"] if name == VQACLSettings.partitions else [name]

    def find_source(self) -> str:
        return "partitions" if self.find(*self._partition_names) else super().find_source()

    def read(self) -> Data:
        return Data(
            tasks=list(VQACL_TYPES),
            splits=self.by_split(self._records()),
            scorer="vqa",
            note=self._note(),
            reconstruction=self.source != "partitions",
            extra_tests=self.coco_gqa(),
            conditions={"split": "standard", "novel_group": self.settings.novel_group},
            keeps_lines=False,
            warnings=self.coco_gqa_warnings(),
            object_groups=self.settings.object_groups,
            novel_group=self.settings.novel_group,
            novel_tasks=_NOVEL_TASKS,
        )

    def _records(self) -> Iterator[tuple[str, Record]]:
        has_groups = self.settings.novel_group or self.settings.object_groups
        for split, task, source in self._questions():
            if task and self.passes_filter(source):
                group = _GROUP_OF[self.categories[source.image_id]] if has_groups else None
                yield split, source.as_record(task, group, self.category(source))

    def _questions(self) -> Iterator[tuple[str, str | None, SourceQuestion]]:
        if self.source != "partitions":
            for split, source in self.read_karpathy_questions():
                yield split, vqacl_task(source.kind, source.question), source
            return
        folder = self.need(*self._partition_names)
        for split, task in ((split, task) for split in SPLITS for task in filter(self.is_chosen, VQACL_TYPES)):
            if (path := self.watch(folder / f"karpathy_{split}_q_{task}.json")).exists():
                yield from ((split, task, source) for source in read_partition(path))

    def _note(self) -> str:
        is_official, novel = self.source == "partitions", self.settings.novel_group
        notes = [
            "VQACL's official partitions."
            if is_official
            else f"VQACL's tasks, reconstructed from {SOURCE_NAMES[self.source]}.",
            "" if self.settings.image_filter else "VQACL's image filter is off.",
            "Each task's object groups are learned one after another." if self.settings.object_groups else "",
            f"Only the first task trains on object group {novel}." if novel else "",
            "COCO-GQA is our reconstruction." if self.coco_gqa_files else "",
        ]
        return " ".join(filter(None, notes))
