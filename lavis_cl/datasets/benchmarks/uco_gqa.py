"""The GQA side of UCo-VQA (Gao et al., CVPR 2026): seven tasks by GQA's detailed question type.

`order1` is `action`, `material`, `logical`, `object`, `color`, `position` and `relation`. `order2` and `order3` are
the paper's other two. The scorer is `gqa`.

`root` needs `images/<imageId>.jpg` and `{train,val,testdev}_balanced_questions.json`. We test on test-dev, because
GQA's own test file has no answers. The shifted split tests on `ood_val_tail.json` from `gqa-ood/GQA-OOD`, since its
test-dev file has fewer than ten questions in some tasks.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from lavis_cl.config.roles import FREE, RECORDED
from lavis_cl.config.settings import one_of
from lavis_cl.datasets.benchmarks.gqa_files import read_gqa
from lavis_cl.datasets.reading import Data, ExtraTest, FolderReader
from lavis_cl.datasets.settings import FolderSettings
from lavis_cl.datasets.sources import Entry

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
_OTHER_ORDERS = {
    "order2": ("relation", "position", "color", "object", "logical", "material", "action"),
    "order3": ("relation", "material", "action", "color", "logical", "position", "object"),
}
_NO_TASK = "no_task"


@dataclass(frozen=True)
class UCoGQASettings(FolderSettings):
    split: Annotated[str, RECORDED, one_of("standard", "shifted")] = "standard"
    """The paper's SS, or with `shifted` its PS: GQA-OOD's test questions, which have rare answers."""
    train_file: Annotated[str | None, FREE] = None
    """The file of training questions, if it has not one of the usual names."""
    val_file: Annotated[str | None, FREE] = None
    """The same for validation."""
    test_file: Annotated[str | None, FREE] = None
    """The same for testing."""
    no_task_test: Annotated[bool, RECORDED] = True
    """Whether the questions that are in no task are scored, as a compositional test."""


class UCoGQA(FolderReader):
    Settings = UCoGQASettings

    def read(self) -> Data:
        files = self._files()
        splits: dict[str, list[Entry]] = {split: [] for split in files}
        others: dict[str, list[Entry]] = {split: [] for split in files}
        for split, path in files.items():
            for source in read_gqa(path):
                task = _TASK_BY_TYPE.get(source.kind)
                (splits if task else others)[split].append(self.entry(source.as_record(task or _NO_TASK)))
        tested = f"{self.settings.split} split with {files['test'].name} as test"
        return Data(
            tasks=list(_DETAILED_TYPES),
            splits=splits,
            scorer="gqa",
            note=f"UCo-VQA's GQA tasks, {tested}, reconstructed from the paper's table.",
            reconstruction=True,
            extra_tests={_NO_TASK: ExtraTest(others, "gqa")} if self.settings.no_task_test else {},
            other_orders=_OTHER_ORDERS,
            keeps_lines=False,
        )

    def _files(self) -> dict[str, Path]:
        names = _FILE_NAMES | ({"test": _SHIFTED_TEST_NAMES} if self.settings.split == "shifted" else {})
        files = self._question_file("train", names["train"]) | self._question_file("test", names["test"])
        # GQA's validation file cannot serve when the test questions come from it.
        is_tested = "val" in files["test"].stem.split("_")
        if self.settings.val_file or (self.find(*names["val"]) and not is_tested):
            files |= self._question_file("val", names["val"])
        return files

    def _question_file(self, split: str, names: tuple[str, ...]) -> dict[str, Path]:
        chosen = getattr(self.settings, f"{split}_file")
        advice = f"{self.key}.{split}_file can name another file"
        path = self.need_for(split, *([chosen] if chosen else names), advice=advice)
        return {split: path} if path else {}
