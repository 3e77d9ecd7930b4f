"""A checkpoint: all that was learned up to some task, and never the frozen backbone.

`tensors.safetensors` has `adapters/<name>/<peft's key>`, `method/<key>` and `state/<key>`. Its `trained/<n>` has a
63-bit hash of each training question of task n, counted from 0.

A checkpoint holds no code, and links in it are not followed. It is refused if the backbone's weights differ. It may
name a local path, a model on Hugging Face's hub or a shipped model type's weights, and any other URL must be allowed
with an option. Its checksums guard against accidents, and not against forgery.
"""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lavis_cl.config.inherited import inherited_data, inherited_model, inherited_run
from lavis_cl.config.paths import no_checkpoint, user_path
from lavis_cl.config.roles import FREE, role_of
from lavis_cl.config.settings import differences, flattened
from lavis_cl.errors import UserError
from lavis_cl.metrics.disjoint import Styles
from lavis_cl.storage import migrations
from lavis_cl.storage.files import read_checksummed
from lavis_cl.storage.results import EarlierRun, TrainingRecord
from lavis_cl.storage.state import FORMAT_VERSION, METADATA, TRAINED, SavedState, StateMetadata
from lavis_cl.storage.stored_run import StoredRun

NO_CHECKPOINT = "model.checkpoint is not set; add --options model.checkpoint=RUN_FOLDER"
logger = logging.getLogger(__name__)


class CheckpointMetadata(StateMetadata, frozen=True):
    model: dict[str, Any]
    """The project file's `model` section."""
    backbone_fingerprint: str
    """A hash of the frozen weights."""
    run: TrainingRecord
    """The data, settings and figures of training, as in `results.json`."""


class Checkpoint(SavedState[CheckpointMetadata]):
    Metadata = CheckpointMetadata
    migrated = staticmethod(migrations.checkpoint)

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

    @classmethod
    def latest(cls, run: Path) -> "Checkpoint | None":
        folders = cls.folders(run)
        return cls(folders[-1]) if folders else None

    @classmethod
    def find(cls, path: Path) -> "Checkpoint":
        """`path` is a checkpoint's folder, or a run's folder for its latest checkpoint."""
        path = user_path(path)
        if (path / METADATA).is_file():
            if "position" in read_checksummed(path / METADATA, FORMAT_VERSION):
                raise UserError(f"{path} is the state of an unfinished task; give one of the run's checkpoints/task_*")
            return cls(path)
        checkpoint, run = cls.latest(path), StoredRun(path)
        if checkpoint is None:
            raise no_checkpoint(path)
        if run.results_file.exists() and not run.results.joined_from:  # as after `forget`, which trains nothing
            checkpoint._check_stands_for(run)
        return checkpoint

    def check_belongs(self, run: StoredRun) -> None:
        """Refuses a checkpoint that another run wrote."""
        trained, results = self.metadata.run, run.results
        then, now = flattened(results.config), flattened(trained.config)  # one may be of a version with more keys
        changed = [
            f"{key} {text}"
            for key, text in differences(then, now).items()
            if key in then and key in now and role_of(key, results.roles) != FREE
        ]
        keys = ["method_file_sha256", "continued_from"]
        if trained.reading_version == results.reading_version:
            keys.append("data_sha256")
        changed += [f"another {key}" for key in keys if getattr(trained, key) != getattr(results, key)]
        logs = zip(trained.training, results.training, strict=False)
        if not changed and any(mine.epoch_losses != theirs.epoch_losses for mine, theirs in logs):
            changed = ["its losses in training were others"]
        if self.metadata.backbone_fingerprint != results.backbone.fingerprint:
            changed.append("other backbone weights")
        if self.folder != self.folder_for(run.path, len(self.tasks)):
            changed.append(f"it has learned {len(self.tasks)} tasks")
        if changed:
            raise UserError(f"{self.folder} is not a checkpoint of the run in {run.path} ({'; '.join(changed)})")

    def _check_stands_for(self, run: StoredRun) -> None:
        """As the latest one, it is about to be taken for the run's model."""
        self.check_belongs(run)
        missing = ", ".join(task for task in run.results.tasks if task not in self.tasks)
        if missing and run.results.complete:
            raise UserError(
                f"the last checkpoint of {run.path} is missing; give the run's training command again to restore it, "
                f"or name {self.folder}, which has not learned {missing}"
            )
        if not run.results.complete:
            unlearned = f" It has not learned {missing}." if missing else ""
            logger.warning("The run in %s has not finished, so %s is used.%s", run.path, self.folder.name, unlearned)

    def project(self) -> dict[str, Any]:
        """The sections of the project file that it was trained with, as far as a command may take them over."""
        config = self.metadata.run.config
        return {
            "model": inherited_model(self.metadata.model),
            "datasets": {name: inherited_data(section) for name, section in config["datasets"].items()},
            "run": inherited_run(config["run"]) | {"output_dir": str(self.run_folder)},
        }

    @property
    def lineage(self) -> list[EarlierRun]:
        """The runs that trained it, the oldest first."""
        run = self.metadata.run
        tasks = [task for log in run.training for task in log.tasks]
        split, state = run.config["run"]["eval_split"], [self.metadata.tensors_sha256, self.metadata.method_state]
        own = EarlierRun(
            tasks=tasks,
            benchmark=run.benchmark,
            datasets=run.config["datasets"],
            split=split,
            scored_sha256={task: run.data_sha256[split][task] for task in tasks},
            data_sha256=run.data_sha256,
            test_scorers=run.compositional_scorers,
            sha256=hashlib.sha256(json.dumps(state).encode()).hexdigest(),
            data_root=run.data_root,
            versions=run.versions,
            reading_version=run.reading_version,
        )
        return [*run.continued_from, own]

    @property
    def folders_so_far(self) -> list[str]:
        """Of the runs that led to it, and last its own."""
        return [*self.metadata.run.earlier_folders, str(self.run_folder.absolute())]

    @property
    def instructions(self) -> dict[str, str]:
        """Of the tasks that had their own."""
        return {task: text for run in self.lineage for task, text in run.benchmark.instructions.items()}

    def instruction_for(self, task: str | None) -> str | None:
        """The task's own, or with no task the one that all have. `None` stands for the model's."""
        found = {self.instructions.get(name) for name in ([task] if task else self.tasks)}
        return found.pop() if len(found) == 1 else None

    def answer_tokens(self, task: str | None) -> int:
        """The length of answer with which the task was scored, or with no task the longest."""
        own = {name: tokens for run in self.lineage for name, tokens in run.benchmark.answer_tokens.items()}
        usual = self.metadata.model["decoding"]["max_new_tokens"]
        return max(own.get(name, usual) for name in ([task] if task else self.tasks))

    @property
    def styles(self) -> Styles:
        """Of the tasks that it learned with disjoint answers."""
        given = ((run.benchmark.disjoint_answers, run.tasks) for run in self.lineage)
        return {task: styles[task] for styles, tasks in given if styles for task in tasks}

    def trained_hashes(self, stored: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Of each task's training questions. A task that was learned before format 2 has none."""
        stored = stored or self.read_tensors()
        return {task: stored[f"{TRAINED}{n}"] for n, task in enumerate(self.tasks) if f"{TRAINED}{n}" in stored}

    def adapters(self) -> dict[str, dict[str, Tensor]]:
        """By name: the LoRA matrices, under peft's key names."""
        found: dict[str, dict[str, Tensor]] = {}
        for key, tensor in self.read_tensors().items():
            if match := re.fullmatch("adapters/(.*)/(.*)", key):
                found.setdefault(match[1], {})[match[2]] = tensor
        return found
