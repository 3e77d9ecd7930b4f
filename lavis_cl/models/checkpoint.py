"""A checkpoint's folder: what was learned, in safetensors and JSON, and never the frozen backbone."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from lavis_cl.datasets.processors import image_processors
from lavis_cl.errors import UserError
from lavis_cl.files import read_sealed, remove, replacing, require_checksum, tensor_bytes, user_path, write_sealed
from lavis_cl.metrics.disjoint import Styles
from lavis_cl.models.settings import CODE_KEYS
from lavis_cl.settings import differences, with_later_keys
from lavis_cl.stored import StoredRun

FORMAT_VERSION = 1
ABOUT = "checkpoint.json"
TENSORS = "tensors.safetensors"
FILES = r"(checkpoint\.json|tensors\.safetensors)"
# With another value in one of these, the stored tensors would load and then mean something else.
_BINDING_KEYS = re.compile(
    r"arch|image_size|prompt|question_cleaning|adapt_image_encoder|adapter_placement|lora\.(rank|scale)"
    r"|method\.(name|router|alpha|scale)|\w+_config\..*"
)
_STATE = "state/"  # before the names of the tensors in a method's `export_state`

logger = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for name in (ABOUT, TENSORS):
            if (folder / name).is_symlink():
                raise UserError(
                    f"{folder / name} is a link, and a checkpoint may not reach outside its folder; copy the file"
                )
        self.about = read_sealed(folder / ABOUT, FORMAT_VERSION)
        self.tasks: list[str] = self.about["tasks"]

    @property
    def run_folder(self) -> Path:
        """The run that holds it, or its own folder if it was copied out of the run."""
        return self.folder.parents[1] if self.folder.parent.name == "checkpoints" else self.folder

    @staticmethod
    def folder_for(run: Path, tasks_learned: int) -> Path:
        return run / "checkpoints" / f"task_{tasks_learned:02d}"

    @classmethod
    def folders(cls, run: Path) -> list[Path]:
        """The oldest first."""
        named = (folder for folder in run.glob("checkpoints/task_*") if re.fullmatch(r"task_\d\d+", folder.name))
        return sorted(filter(cls.is_in, named), key=lambda folder: int(folder.name.removeprefix("task_")))

    @staticmethod
    def is_in(folder: Path) -> bool:
        """Whole or not."""
        return (folder / ABOUT).exists() or (folder / TENSORS).exists()

    @staticmethod
    def delete(folder: Path) -> None:
        remove(folder, FILES)

    @classmethod
    def latest(cls, run: Path) -> "Checkpoint | None":
        return cls(folders[-1]) if (folders := cls.folders(run)) else None

    @classmethod
    def find(cls, path: Path) -> "Checkpoint":
        """`path` is a checkpoint's folder, or a run's folder for its latest checkpoint."""
        path = user_path(path)
        checkpoint = cls(path) if (path / ABOUT).is_file() else cls.latest(path)
        if checkpoint is None:
            raise UserError(f"no checkpoint in {path}: expected a run's output folder or one of its checkpoints/task_*")
        if "model" not in checkpoint.about:
            raise UserError(f"{path} is the state of an unfinished task; give one of the run's checkpoints/task_*")
        if checkpoint.folder != path and (run := StoredRun(path)).results_file.exists():
            checkpoint._check_stands_for(run)
        return checkpoint

    def check_belongs(self, run: StoredRun) -> None:
        """Refuses a checkpoint that another run wrote."""
        trained, results = self.about["run"], run.results
        changed = [f"{key} {text}" for key, text in run.changed_settings(trained["config"]).items()]
        keys = ("data_sha256", "method_file_sha256", "continued_from")
        changed += [f"another {key}" for key in keys if (trained.get(key) or None) != (results.get(key) or None)]
        losses = zip(trained["training"], results["training"], strict=False)
        if not changed and any(mine["epoch_losses"] != theirs["epoch_losses"] for mine, theirs in losses):
            changed = ["its losses in training were others"]
        if self.about["backbone_fingerprint"] != results["backbone"]["fingerprint"]:
            changed.append("other backbone weights")
        if self.folder != self.folder_for(run.path, len(self.tasks)):
            changed.append(f"it has learned {len(self.tasks)} tasks")
        if changed:
            raise UserError(f"{self.folder} is not a checkpoint of the run in {run.path} ({'; '.join(changed)})")

    def _check_stands_for(self, run: StoredRun) -> None:
        """As the latest one, it is about to be taken for the run's model."""
        self.check_belongs(run)
        missing = ", ".join(task for task in run.results["tasks"] if task not in self.tasks)
        if missing and run.results["complete"]:
            raise UserError(
                f"the last checkpoint of {run.path} is missing; give the run's training command again to restore it, "
                f"or name {self.folder}, which has not learned {missing}"
            )
        if not run.results["complete"]:
            unlearned = missing and f" It has not learned {missing}."
            logger.warning("The run in %s has not finished, so %s is used.%s", run.path, self.folder.name, unlearned)

    def project(self) -> dict[str, Any]:
        """The sections of the project file that it was trained with, less anything that would run code."""
        model = {key: value for key, value in self.about["model"].items() if key not in CODE_KEYS}
        config = self.about["run"]["config"]
        return {"model": model, "datasets": config["datasets"], "run": config["run"] | {"device": "auto"}}

    @property
    def lineage(self) -> list[dict[str, Any]]:
        """The runs that taught it, the oldest first, each with the `tasks` that it added."""
        run = self.about["run"]
        earlier = run.get("continued_from", [])
        tasks, split = self.tasks[sum(len(other["tasks"]) for other in earlier) :], run["config"]["run"]["eval_split"]
        state = json.dumps([self.about["tensors_sha256"], self.about["method_state"]])
        own = {
            "tasks": tasks,
            "benchmark": run["benchmark"],
            "datasets": self.project()["datasets"],
            "split": split,
            "scored_sha256": {task: run["data_sha256"][split][task] for task in tasks},
            "sha256": hashlib.sha256(state.encode()).hexdigest(),
        }
        return [*earlier, own | ({"data_root": run["data_root"]} if "data_root" in run else {})]

    @property
    def styles(self) -> Styles:
        """Of the tasks that it learned with disjoint answers."""
        given = ((run["benchmark"]["disjoint_answers"], run["tasks"]) for run in self.lineage)
        return {task: styles[task] for styles, tasks in given if styles for task in tasks}

    @property
    def image_processor(self) -> dict[str, Any]:
        """The one that it was scored with."""
        (data,) = self.project()["datasets"].values()
        return image_processors(data["vis_processor"], self.about["model"]["image_size"], "vis_processor")["eval"]

    @staticmethod
    def write(folder: Path, about: dict[str, Any], tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        in_state = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        about = about | {"method_state": {key: value for key, value in state.items() if key not in in_state}}
        about["state_tensors"] = list(in_state)
        tensors = {**tensors, **{_STATE + key: value for key, value in in_state.items()}}
        data = tensor_bytes(tensors)
        about["tensors_sha256"] = hashlib.sha256(data).hexdigest()
        with replacing(folder) as temporary:
            write_sealed(temporary / ABOUT, {"format_version": FORMAT_VERSION, **about})
            (temporary / TENSORS).write_bytes(data)

    def check_settings(self, section: dict[str, Any]) -> None:
        found = differences(with_later_keys(self.about["model"], section), section)
        changed = [f"model.{key} {text}" for key, text in found.items() if _BINDING_KEYS.fullmatch(key)]
        if changed:
            raise UserError(f"{self.folder} was trained with other settings: {'; '.join(changed)}")

    def read_tensors(self) -> dict[str, Tensor]:
        path = self.folder / TENSORS
        try:
            data = path.read_bytes()
            require_checksum(path, hashlib.sha256(data).hexdigest(), self.about["tensors_sha256"])
            return load(data)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {path}: {error}") from None

    def adapters(self) -> dict[str, dict[str, Tensor]]:
        """By name: the LoRA matrices, under peft's key names."""
        found: dict[str, dict[str, Tensor]] = {}
        for key, tensor in self.read_tensors().items():
            if match := re.fullmatch("adapters/(.*)/(.*)", key):
                found.setdefault(match[1], {})[match[2]] = tensor
        return found

    def restore(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Fills `tensors` in place, and returns the method's state. The file must have just these names and shapes."""
        path, stored = self.folder / TENSORS, self.read_tensors()
        in_state = {_STATE + key: key for key in self.about.get("state_tensors", ())}
        if missing := sorted({*tensors, *in_state} - stored.keys()):
            raise UserError(f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
        state = self.about["method_state"] | {key: stored.pop(name) for name, key in in_state.items()}
        for key, value in stored.items():
            if key not in tensors or tensors[key].shape != value.shape:
                raise UserError(f"{path} does not fit the configured model: {key} is unexpected or has another shape")
            tensors[key].copy_(value)
        return state
