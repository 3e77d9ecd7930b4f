"""The VQA side of UCo-VQA (Gao et al., CVPR 2026): eight tasks by VQA v2's question type."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from lavis_cl.config.roles import RECORDED
from lavis_cl.config.settings import one_of, require
from lavis_cl.datasets.readers import SourceQuestion
from lavis_cl.datasets.readers.vqa import read_vqa
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.settings import HoldOutSettings
from lavis_cl.datasets.vqa_base import SOURCE_NAMES, VQABuilder, VQASettings
from lavis_cl.datasets.vqa_types import UCO_TYPES, uco_task
from lavis_cl.errors import UserError


@dataclass
class UCoVQASettings(VQASettings, HoldOutSettings):
    split: Annotated[str, RECORDED, one_of("standard", "shifted")] = "standard"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.split == "standard" or not self.coco_gqa_files,
            "coco_gqa_files needs the standard split: VQA-CP v2 trains on Karpathy's test images",
        )


class UCoVQABuilder(VQABuilder):
    NAME = "uco_vqa"
    TASKS = tuple(UCO_TYPES)
    Settings = UCoVQASettings

    def locate_sources(self) -> None:
        super().locate_sources()
        self.is_shifted = self.settings.split == "shifted"
        if self.is_shifted:
            self.held_out = self.settings.val_fraction

    def read_records(self) -> Iterator[tuple[str, Record]]:
        for split, source in self._read_vqa_cp() if self.is_shifted else self.read_karpathy_questions():
            if (task := uco_task(source.kind)) and self.passes_filter(source):
                yield split, source.as_record(task, category=self.category(source))

    def _read_vqa_cp(self) -> Iterator[tuple[str, SourceQuestion]]:
        for split in ("train", "test") if self.need_for("train", "vqacp_v2_train_questions.json") else ("test",):
            questions, annotations = (self.need(f"vqacp_v2_{split}_{k}.json") for k in ("questions", "annotations"))
            for source in read_vqa(questions, annotations):
                if not source.image:
                    raise UserError(f"question {source.id} of {questions} has no coco_split")
                yield split, source

    def conditions(self) -> dict[str, Any]:
        """VQA-CP v2 reshuffles VQA v2, so each split's test questions are among the other's training questions."""
        return super().conditions() | {"split": self.settings.split}

    def describe(self) -> dict[str, Any]:
        source = "VQA-CP v2" if self.is_shifted else f"{SOURCE_NAMES[self.source]}, on Karpathy's split"
        note = f"UCo-VQA's VQA tasks, {self.settings.split} split, reconstructed from {source}."
        coco_gqa = " COCO-GQA is our reconstruction." if self.settings.coco_gqa_files else ""
        return {"note": note + coco_gqa, "reconstruction": True}
