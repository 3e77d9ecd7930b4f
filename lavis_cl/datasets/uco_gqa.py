"""The GQA side of UCo-VQA (Gao et al., CVPR 2026): seven tasks by GQA's detailed question type."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from lavis_cl.config.roles import FREE, RECORDED
from lavis_cl.config.settings import one_of
from lavis_cl.datasets.base import FolderBuilder
from lavis_cl.datasets.readers.gqa import read_gqa
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.selection import CompositionalTest, is_held_out
from lavis_cl.datasets.settings import HoldOutSettings

# task -> GQA's `types.detailed` values. Questions of any other type are in no task.
_DETAILED_TYPES = {
    "action": "activity activityChoose activityWho",
    "material": "material materialChoose materialVerify materialVerifyC twoSameMaterial twoSameMaterialC",
    "logical": "comparativeChoose diffAnimals diffAnimalsC sameAnimals sameAnimalsC sameGender sameGenderC twoCommon "
    "twoDifferent twoDifferentC twoSame twoSameC",
    "object": "category categoryThis categoryThisChoose objThisChoose place placeChoose",
    "color": "directOf directWhich",
    "position": "positionQuery positionVerify positionVerifyC",
    "relation": "categoryRelO categoryRelOChoose categoryRelS dir positionChoose relChooser relO relS relVerify "
    "relVerifyCo relVerifyCr sameRelate",
}
_TASK_BY_TYPE = {kind: task for task, kinds in _DETAILED_TYPES.items() for kind in kinds.split()}

# The names looked for, the official one first. GQA's own test file has no answers, so test-dev serves.
_FILE_NAMES = {
    "train": ("train_balanced_questions.json", "train_questions.json"),
    "val": ("val_balanced_questions.json", "val_questions.json"),
    "test": ("testdev_balanced_questions.json", "test_questions.json"),
}
_SHIFTED_TEST_NAMES = ("ood_val_tail.json", "ood_testdev_tail.json", "ood_test_tail.json")


@dataclass
class UCoGQASettings(HoldOutSettings):
    split: Annotated[str, RECORDED, one_of("standard", "shifted")] = "standard"
    train_file: Annotated[str | None, FREE] = None
    val_file: Annotated[str | None, FREE] = None
    test_file: Annotated[str | None, FREE] = None
    no_task_test: Annotated[bool, RECORDED] = True


class UCoGQABuilder(FolderBuilder):
    NAME = "uco_gqa"
    TASKS = tuple(_DETAILED_TYPES)
    SCORER = "gqa"
    Settings = UCoGQASettings
    OTHER_ORDERS: ClassVar = {
        "order2": ("relation", "position", "color", "object", "logical", "material", "action"),
        "order3": ("relation", "material", "action", "color", "logical", "position", "object"),
    }

    def locate_sources(self) -> None:
        super().locate_sources()
        names = _FILE_NAMES | ({"test": _SHIFTED_TEST_NAMES} if self.settings.split == "shifted" else {})
        self.files = self._question_file("train", names["train"]) | self._question_file("test", names["test"])
        # GQA's validation file cannot serve when the test questions come from it.
        is_tested = "val" in self.files["test"].stem.split("_")
        if self.settings.val_file or (self.find(*names["val"]) and not is_tested):
            self.files |= self._question_file("val", names["val"])
        else:
            self.held_out = self.settings.val_fraction

    def _question_file(self, split: str, names: tuple[str, ...]) -> dict[str, Path]:
        if chosen := getattr(self.settings, f"{split}_file"):
            names = (chosen,)
        path = self.need_for(split, *names, advice=f"{self.key}.{split}_file can name another file")
        return {split: path} if path else {}

    def read_records(self) -> Iterator[tuple[str, Record]]:
        for split, path in self.files.items():
            for source in read_gqa(path):
                if task := _TASK_BY_TYPE.get(source.kind):
                    yield split, source.as_record(task)

    def read_compositional(self, split: str) -> dict[str, CompositionalTest]:
        path = self.files.get(split) or self.files.get("train")
        if not self.settings.no_task_test or not path:
            return {}
        records = [
            source.as_record("no_task")
            for source in read_gqa(path)
            if source.kind not in _TASK_BY_TYPE and (split in self.files or is_held_out(source.image, self.held_out))
        ]
        return {"no_task": CompositionalTest(records, self.images, self.scorer)}

    def describe(self) -> dict[str, Any]:
        tested = f"{self.settings.split} split with {self.files['test'].name} as test"
        return {"note": f"UCo-VQA's GQA tasks, {tested}, reconstructed from the paper's table.", "reconstruction": True}
