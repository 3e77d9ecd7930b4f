"""What the two benchmarks on VQA v2 share: its sources, Karpathy's split, the image filter and COCO-GQA.

The scorer is `vqa`. The photos are COCO 2014's, in `images/train2014/` and `images/val2014/`. These files lie in
`root` or `root/annotations/`:

- For `source: vqa_v2`, `v2_OpenEnded_mscoco_{train,val}2014_questions.json` and
  `v2_mscoco_{train,val}2014_annotations.json`.
- For `source: lavis`, its `vqa_train.json` and `vqa_val.json`. A question's type then follows from its opening words.
- For both, Karpathy's `dataset_coco.json`, whose `restval` counts as training data.
- For COCO-GQA, GQA's `val_all_questions.json` and Visual Genome's `image_data.json`. That test has every question
  about one of Karpathy's test photos.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from lavis_cl.config.roles import FREE, RECORDED
from lavis_cl.config.settings import one_of, require
from lavis_cl.datasets.benchmarks import vqa_files
from lavis_cl.datasets.benchmarks.gqa_files import read_coco_ids, read_gqa
from lavis_cl.datasets.benchmarks.official_files import SourceQuestion
from lavis_cl.datasets.benchmarks.vqa_types import type_from_text
from lavis_cl.datasets.reading import SPLITS, ExtraTest, FolderReader
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.settings import FolderSettings
from lavis_cl.datasets.sources import Entry
from lavis_cl.errors import UserError

_OFFICIAL = [
    (f"v2_OpenEnded_mscoco_{part}_questions.json", f"v2_mscoco_{part}_annotations.json")
    for part in ("train2014", "val2014")
]
_COCO_GQA = "val_all_questions.json"
_LAVIS = ("vqa_train.json", "vqa_val.json")
_READERS: dict[str, Any] = {
    "vqa_v2": (vqa_files.read_vqa, _OFFICIAL),
    "lavis": (vqa_files.read_lavis_vqa, [(name,) for name in _LAVIS]),
}
SOURCE_NAMES = {
    "vqa_v2": "the VQA v2 files",
    "lavis": "LAVIS's VQA lists, with the question types derived from the text",
}


@dataclass(frozen=True)
class VQASettings(FolderSettings):
    source: Annotated[str, RECORDED, one_of("auto", *SOURCE_NAMES)] = "auto"
    """Which files are read. By default, the first kind that is there."""
    karpathy_split: Annotated[str, FREE] = "dataset_coco.json"
    """The file with Karpathy's split of COCO's images."""
    image_filter: Annotated[bool, RECORDED] = False
    """Whether only the images that VQACL's loaders keep are used."""
    category_map: Annotated[str, FREE] = "ImgId_cate_map.json"
    """VQACL's file with each image's category, which the filter needs."""
    coco_gqa_files: Annotated[list[str] | str, FREE] = field(default_factory=list)
    """GQA's question files, for the compositional test COCO-GQA. `auto` takes the usual one, if it is there."""
    visual_genome_images: Annotated[str, FREE] = "image_data.json"
    """Visual Genome's file, which says which of GQA's photos are COCO's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_list = isinstance(self.coco_gqa_files, list)
        require(is_list or self.coco_gqa_files == "auto", "coco_gqa_files must be a list such as [a.json], or auto")


class VQAReader(FolderReader):
    @cached_property
    def source(self) -> str:
        return self.find_source() if self.settings.source == "auto" else self.settings.source

    def find_source(self) -> str:
        return "lavis" if self.find(*_LAVIS) and not self.find(*(names[0] for names in _OFFICIAL)) else "vqa_v2"

    def by_split(self, records: Iterable[tuple[str, Record]], splits: Iterable[str] = SPLITS) -> dict[str, list[Entry]]:
        entries: dict[str, list[Entry]] = {split: [] for split in splits}
        for split, record in records:
            entries[split].append(self.entry(record))
        return entries

    @cached_property
    def karpathy(self) -> dict[str, tuple[str, str]]:
        return vqa_files.read_karpathy_split(self.need(self.settings.karpathy_split))

    @cached_property
    def categories(self) -> dict[str, int]:
        advice = f"get it from VQACL's repository, or set {self.key}.image_filter=false"
        return vqa_files.read_categories(self.need(self.settings.category_map, advice=advice))

    def passes_filter(self, source: SourceQuestion) -> bool:
        """VQACL's loaders keep an image only if its COCO category id is below 80, and the published counts show it."""
        return not self.settings.image_filter or self.categories.get(source.image_id, 80) < 80

    def category(self, source: SourceQuestion) -> int | None:
        """Of an image that passes the filter. Without the filter, the map of categories is not read."""
        return self.categories[source.image_id] if self.settings.image_filter else None

    def read_karpathy_questions(self) -> Iterator[tuple[str, SourceQuestion]]:
        """(split, question) for all of VQA v2 that has answers."""
        read, (first, second) = _READERS[self.source]
        # The first part has training images only.
        parts = [first, second] if self.need_for("train", first[0]) else [second]
        readers = [read(*map(self.need, names)) for names in parts]
        for reader in readers:
            for source in reader:
                if source.image_id not in self.karpathy:
                    split_file = self.need(self.settings.karpathy_split)
                    raise UserError(f"image {source.image_id} of question {source.id} is not in {split_file}")
                split, image = self.karpathy[source.image_id]
                yield split, source._replace(image=image, kind=source.kind or type_from_text(source.question))

    @cached_property
    def coco_gqa_files(self) -> list[str]:
        if self.settings.coco_gqa_files != "auto":
            return self.settings.coco_gqa_files
        return [_COCO_GQA] if self.find(_COCO_GQA) and self.find(self.settings.visual_genome_images) else []

    def coco_gqa_warnings(self) -> list[str]:
        if self.coco_gqa_files or self.settings.coco_gqa_files != "auto":
            return []
        needed = f"{_COCO_GQA} and {self.settings.visual_genome_images}"
        return [f"The compositional test COCO-GQA is left out. It needs {needed} in {self.root}."]

    def coco_gqa(self) -> dict[str, ExtraTest]:
        """The GQA questions, balanced or not, about the COCO photos that are scored."""
        if not self.coco_gqa_files:
            return {}
        coco_ids = read_coco_ids(self.need(self.settings.visual_genome_images))
        records = {}
        files = [self.need(name) for name in self.coco_gqa_files]
        for source in (source for file in files for source in read_gqa(file, balanced_only=False)):
            split, image = self.karpathy.get(coco_ids.get(source.image_id, ""), ("", ""))
            if split in ("val", "test"):
                records[source.id] = split, source._replace(image=image).as_record("coco_gqa")
        splits = self.by_split(records.values(), ("val", "test"))
        if not splits["test"]:
            raise UserError(
                f"no question of {self.key}.coco_gqa_files is about a test image; GQA's train and val files have "
                "some, and its test-dev file has none"
            )
        return {"coco_gqa": ExtraTest(splits, "gqa")}
