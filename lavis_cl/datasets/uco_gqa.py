"""The GQA side of UCo-VQA (Gao et al., CVPR 2026): seven tasks by GQA's detailed question type."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lavis.common.registry import registry

from lavis_cl.datasets.base import FolderBuilder, FolderSettings
from lavis_cl.datasets.readers.gqa import read_gqa
from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError
from lavis_cl.seeds import stable_hash
from lavis_cl.settings import require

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

# The names looked for under `root`, the official one first. GQA's own test file has no answers, so test-dev serves.
_FILE_NAMES = {
    "train": ("train_balanced_questions.json", "train_questions.json"),
    "val": ("val_balanced_questions.json", "val_questions.json"),
    "test": ("testdev_balanced_questions.json", "test_questions.json"),
}


@dataclass
class UCoGQASettings(FolderSettings):
    train_file: str | None = None
    val_file: str | None = None
    test_file: str | None = None
    val_fraction: float = 0.1  # of the training images, held out when there is no validation file

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.val_fraction < 1, f"val_fraction must be at least 0 and below 1, not {self.val_fraction}")


@registry.register_builder("uco_gqa")
class UCoGQABuilder(FolderBuilder):
    NAME = "uco_gqa"
    TASKS = tuple(_DETAILED_TYPES)
    SCORER = "gqa"
    NOTE = "UCo-VQA's GQA tasks, reconstructed from the paper's table, with GQA's original answers."
    Settings = UCoGQASettings

    def read_records(self) -> Iterator[tuple[str, Record]]:
        files = {split: self._question_file(split) for split in _FILE_NAMES}
        if files["val"] == files["test"] and self.settings.val_file is None:  # the user tests on GQA's validation file
            files["val"] = None
        held_out = 0 if files["val"] else self.settings.val_fraction
        for split, path in files.items():
            for source in read_gqa(path) if path else ():
                if task := _TASK_BY_TYPE.get(source.kind):
                    record = Record(source.id, f"{source.image_id}.jpg", source.question, source.answers, task)
                    is_held_out = split == "train" and stable_hash("val", source.image_id) / 2**63 < held_out
                    yield "val" if is_held_out else split, record

    def _question_file(self, split: str) -> Path | None:
        if chosen := getattr(self.settings, f"{split}_file"):
            return self.path(chosen)
        found = next((path for path in map(self.path, _FILE_NAMES[split]) if path.is_file()), None)
        if found is None and split != "val":
            names = " or ".join(_FILE_NAMES[split])
            raise UserError(f"{self.root} has no {names}; datasets.uco_gqa.{split}_file can name another file")
        return found
