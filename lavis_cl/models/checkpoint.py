"""A checkpoint's folder: what was learned, in safetensors and JSON, and never the frozen backbone."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lavis_cl.errors import UserError
from lavis_cl.files import read_versioned, replacing, write_json
from lavis_cl.settings import differences

FORMAT_VERSION = 1
ABOUT = "checkpoint.json"
TENSORS = "tensors.safetensors"
# With another value in one of these, the stored tensors would load and then mean something else.
_BINDING_KEYS = re.compile(
    r"arch|image_size|prompt|question_cleaning|adapt_image_encoder|lora\.(rank|scale)|method\.name|\w+_config\..*"
)
_STATE = "state/"  # before the names of the tensors in a method's `export_state`


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.about = read_versioned(folder / ABOUT, FORMAT_VERSION)
        self.tasks: list[str] = self.about["tasks"]

    @property
    def run_folder(self) -> Path:
        """The run that holds it, or its own folder if it was copied out of the run."""
        return self.folder.parents[1] if self.folder.parent.name == "checkpoints" else self.folder

    @staticmethod
    def folder_for(run: Path, tasks_learned: int) -> Path:
        return run / "checkpoints" / f"task_{tasks_learned:02d}"

    @classmethod
    def latest(cls, run: Path) -> "Checkpoint | None":
        numbers = [folder.name.removeprefix("task_") for folder in run.glob("checkpoints/task_*")]
        learned = [int(number) for number in numbers if number.isdigit()]
        return cls(cls.folder_for(run, max(learned))) if learned else None

    @classmethod
    def find(cls, path: Path) -> "Checkpoint":
        """`path` is a checkpoint's folder, or a run's folder for its latest checkpoint."""
        checkpoint = cls(path) if (path / ABOUT).is_file() else cls.latest(path)
        if checkpoint is None:
            raise UserError(f"no checkpoint in {path}: expected a run's output folder or one of its checkpoints/task_*")
        return checkpoint

    @staticmethod
    def write(folder: Path, about: dict[str, Any], tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        in_state = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        about = about | {"method_state": {key: value for key, value in state.items() if key not in in_state}}
        about["state_tensors"] = list(in_state)
        tensors = {**tensors, **{_STATE + key: value for key, value in in_state.items()}}
        with replacing(folder) as temporary:
            write_json(temporary / ABOUT, {"format_version": FORMAT_VERSION, **about})
            # On a GPU the LSTM's tensors share one block of memory, which safetensors refuses.
            save_file({key: t.to("cpu", copy=True).contiguous() for key, t in tensors.items()}, temporary / TENSORS)

    def check_settings(self, section: dict[str, Any]) -> None:
        found = differences(self.about["model"], section)
        changed = [f"model.{key} {text}" for key, text in found.items() if _BINDING_KEYS.fullmatch(key)]
        if changed:
            raise UserError(f"{self.folder} was trained with other settings: {'; '.join(changed)}")

    def restore(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Fills `tensors` in place, and returns the method's state. The file must have just these names and shapes."""
        path = self.folder / TENSORS
        try:
            stored = load_file(path)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {path}: {error}") from None
        in_state = {_STATE + key: key for key in self.about.get("state_tensors", ())}
        if missing := sorted({*tensors, *in_state} - stored.keys()):
            raise UserError(f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
        state = self.about["method_state"] | {key: stored.pop(name) for name, key in in_state.items()}
        for key, value in stored.items():
            if key not in tensors or tensors[key].shape != value.shape:
                raise UserError(f"{path} does not fit the configured model: {key} is unexpected or has another shape")
            tensors[key].copy_(value)
        return state
