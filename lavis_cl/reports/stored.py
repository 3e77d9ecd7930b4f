"""The results and predictions in the folder of a run or an evaluation."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from lavis_cl.errors import UserError
from lavis_cl.files import read_versioned, replacing, write_json
from lavis_cl.metrics.predictions import Prediction, by_task
from lavis_cl.metrics.tally import CHECKPOINT, ZERO_SHOT, after_task

R = TypeVar("R", bound="StoredRun")
FORMAT_VERSION = 1
# These settings change where or how fast a run works, and none of its numbers.
FREE_KEYS = (
    *("output_dir", "num_workers", "tensorboard", "feature_cache_gb", "cache_dir", "images_per_shard"),
    *("checkpoint_minutes", "checkpoint_steps", "keep_checkpoints"),
    "continue_from",  # where the checkpoint lies: its content is compared
)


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

    def predictions_file(self, stage: str) -> Path:
        return self.path / "predictions" / f"{stage}.jsonl"

    def predictions(self, stage: str) -> list[Prediction]:
        path, expected = self.predictions_file(stage), self.results["stages"][stage]
        try:
            predictions = [Prediction(**json.loads(line)) for line in path.read_bytes().splitlines()]
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged: {error}") from None
        if len(predictions) != expected:
            raise UserError(f"{path} is damaged: it has {len(predictions)} predictions, and had {expected}")
        return predictions

    def predictions_sha256(self, stage: str) -> str:
        return hashlib.sha256(self.predictions_file(stage).read_bytes()).hexdigest()

    def write_results(self, results: dict[str, Any]) -> None:
        write_json(self.results_file, {"format_version": FORMAT_VERSION} | results)

    def write_predictions(self, stage: str, predictions: Sequence[Prediction]) -> None:
        with replacing(self.predictions_file(stage)) as temporary, temporary.open("w") as file:
            file.writelines(json.dumps(asdict(prediction)) + "\n" for prediction in predictions)
