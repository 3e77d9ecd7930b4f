"""The VQA side of UCo-VQA (Gao et al., CVPR 2026): eight tasks by VQA v2's question type.

The tasks are `location`, `commonsense`, `type`, `action`, `color`, `count`, `recognition` and `judge`. The shifted
split needs `vqacp_v2_{train,test}_{questions,annotations}.json`. One split's test questions can be the other's
training questions, so `evaluate` refuses to mix them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from lavis_cl.config.roles import RECORDED
from lavis_cl.config.settings import one_of, require
from lavis_cl.datasets.benchmarks.official_files import SourceQuestion
from lavis_cl.datasets.benchmarks.vqa_files import read_vqa
from lavis_cl.datasets.benchmarks.vqa_types import UCO_TYPES, uco_task
from lavis_cl.datasets.benchmarks.vqa_v2 import SOURCE_NAMES, VQAReader, VQASettings
from lavis_cl.datasets.reading import SPLITS, Data
from lavis_cl.errors import UserError


@dataclass(frozen=True)
class UCoVQASettings(VQASettings):
    split: Annotated[str, RECORDED, one_of("standard", "shifted")] = "standard"
    """The paper's SS, or with `shifted` its PS: VQA-CP v2, whose test answers are distributed unlike training's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.split == "standard" or not self.coco_gqa_files,
            "coco_gqa_files needs the standard split: VQA-CP v2 trains on Karpathy's test images",
        )


class UCoVQA(VQAReader):
    Settings = UCoVQASettings

    def read(self) -> Data:
        is_shifted, records = self.settings.split == "shifted", []
        for split, source in self._read_vqa_cp() if is_shifted else self.read_karpathy_questions():
            task = uco_task(source.kind)
            if task and self.passes_filter(source):
                records.append((split, source.as_record(task, category=self.category(source))))
        origin = "VQA-CP v2" if is_shifted else f"{SOURCE_NAMES[self.source]}, on Karpathy's split"
        note = f"UCo-VQA's VQA tasks, {self.settings.split} split, reconstructed from {origin}."
        return Data(
            tasks=list(UCO_TYPES),
            splits=self.by_split(records, ("train", "test") if is_shifted else SPLITS),
            scorer="vqa",
            note=f"{note} COCO-GQA is our reconstruction." if self.coco_gqa_files else note,
            reconstruction=True,
            extra_tests=self.coco_gqa(),
            # VQA-CP v2 reshuffles VQA v2, so each split's test questions are among the other's training questions.
            conditions={"split": self.settings.split},
            keeps_lines=False,
            warnings=self.coco_gqa_warnings(),
        )

    def _read_vqa_cp(self) -> Iterator[tuple[str, SourceQuestion]]:
        for split in ("train", "test") if self.need_for("train", "vqacp_v2_train_questions.json") else ("test",):
            questions, annotations = (self.need(f"vqacp_v2_{split}_{k}.json") for k in ("questions", "annotations"))
            for source in read_vqa(questions, annotations):
                if not source.image:
                    raise UserError(f"question {source.id} of {questions} has no coco_split")
                yield split, source
