"""The results and predictions in the folder of a run or an evaluation."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from lavis_cl.errors import UserError
from lavis_cl.files import read_versioned, replacing, require_checksum, write_json
from lavis_cl.metrics.predictions import Prediction, by_task
from lavis_cl.metrics.tally import CHECKPOINT, ZERO_SHOT, after_task
from lavis_cl.settings import differences, with_later_keys

R = TypeVar("R", bound="StoredRun")
FORMAT_VERSION = 1
# These settings change where or how fast a run works, and none of its numbers.
FREE_KEYS = (
    *("output_dir", "num_workers", "tensorboard", "feature_cache_gb", "cache_dir", "images_per_shard"),
    *("checkpoint_minutes", "checkpoint_steps", "keep_checkpoints"),
    "continue_from",  # where the checkpoint lies: its content is compared
)
# Where the data lies. Its content is compared in their place.
_DATA_PLACES = (
    *("root", "images", "train_file", "val_file", "test_file", "train_images", "val_images", "test_images"),
    *("compositional_file", "compositional_images", "karpathy_split", "category_map", "partitions"),
    *("coco_gqa_files", "visual_genome_images"),
)
_MARK = ".lavis-cl"  # says that the folder was ours before it had results
# The names that a run writes under. Whatever else its folder holds is the user's.
_STAGE = r"(compositional_)?(zero_shot|expert_\d\d+)|task_\d\d+|checkpoint|compositional|shuffled_images"
PHASE = r"zero_shot_[0-9a-f]{8}|(task|scores)_\d\d+"
_WRITTEN = rf"log\.txt|\.lock|predictions/({_STAGE})\.jsonl|progress/({PHASE})"


class StoredRun:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.results_file = path / "results.json"

    @classmethod
    def finished(cls: type[R], path: Path) -> R:
        """`path` is a folder, or its `results.json`."""
        run = cls(path.parent if path.name == "results.json" else path)
        if not run.results_file.is_file():
            raise UserError(f"{path} is not a run's folder: it has no results.json")
        if not run.results.get("complete"):
            raise UserError(f"the run in {path} has not finished")
        return run

    @cached_property
    def results(self) -> dict[str, Any]:
        return read_versioned(self.results_file, FORMAT_VERSION)

    @property
    def is_evaluation(self) -> bool:
        return CHECKPOINT in self.results["stages"]

    @cached_property
    def final_predictions(self) -> dict[str, list[Prediction]]:
        """By task."""
        return by_task(self.predictions(CHECKPOINT if self.is_evaluation else after_task(len(self.results["tasks"]))))

    @property
    def zero_shot_predictions(self) -> dict[str, list[Prediction]]:
        return by_task(self.predictions(ZERO_SHOT))

    def changed_settings(self, config: dict[str, Any]) -> dict[str, str]:
        """By key, how `config` differs from the run's in anything that could change a number."""
        changed = differences(
            with_later_keys(self.results["config"], config), with_later_keys(config, self.results["config"])
        )
        if "model.method.name" in changed:  # another method has other keys, which need no listing
            changed = {k: v for k, v in changed.items() if k == "model.method.name" or "model.method." not in k}
        places = (*FREE_KEYS, *_DATA_PLACES)
        free = {key: places if key.startswith("datasets.") else FREE_KEYS for key in changed}
        return {key: text for key, text in changed.items() if key.rpartition(".")[2] not in free[key]}

    def check_vacant(self) -> None:
        """Refuses a folder in which a file that is not ours has one of our names."""
        began = any(self.path.glob("progress/zero_shot_*/pass_*.json"))  # under version 0.1, which left no mark
        if began or self.results_file.exists() or (self.path / _MARK).exists():
            return
        for path in [*self.path.glob("*"), *self.path.glob("predictions/*"), *self.path.glob("progress/*")]:
            is_empty = path.is_file() and not path.stat().st_size
            if re.fullmatch(_WRITTEN, path.relative_to(self.path).as_posix()) and not is_empty:
                raise UserError(f"{path} was not written by lavis-cl, and is in the way; choose another output folder")

    def claim(self) -> Path:
        """Marks the folder as ours, and returns the mark."""
        self.check_vacant()
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / _MARK).touch()
        return self.path / _MARK

    def predictions_file(self, stage: str) -> Path:
        return self.path / "predictions" / f"{stage}.jsonl"

    def predictions(self, stage: str) -> list[Prediction]:
        path = self.predictions_file(stage)
        require_checksum(path, self.predictions_sha256(stage), self.results["stages_sha256"][stage])
        try:
            return [Prediction(**json.loads(line)) for line in path.read_bytes().splitlines()]
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged: {error}") from None

    def predictions_sha256(self, stage: str) -> str:
        return hashlib.sha256(self.predictions_file(stage).read_bytes()).hexdigest()

    def write_results(self, results: dict[str, Any]) -> None:
        write_json(self.results_file, {"format_version": FORMAT_VERSION} | results)

    def write_predictions(self, stage: str, predictions: Sequence[Prediction]) -> None:
        with replacing(self.predictions_file(stage)) as temporary, temporary.open("w") as file:
            file.writelines(json.dumps(asdict(prediction)) + "\n" for prediction in predictions)
