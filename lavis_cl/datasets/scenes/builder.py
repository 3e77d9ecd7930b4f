"""Turns the rendered world into a benchmark."""

import io
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lavis.common.registry import registry

from lavis_cl.datasets.base import COMPOSITIONAL, SPLITS, BuilderSettings, ContinualBuilder
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.scenes.questions import TASKS, ask, ask_composed
from lavis_cl.datasets.scenes.world import Scene, draw_scene, render
from lavis_cl.seeds import stable_hash
from lavis_cl.settings import require_positive


@dataclass
class ScenesSettings(BuilderSettings):
    seed: int = 0
    train_scenes: int = 1000
    test_scenes: int = 300  # and as many for validation

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "train_scenes", "test_scenes")


@registry.register_builder("scenes")
class ScenesBuilder(ContinualBuilder):
    """Every scene gets one question of each task. Validation and test scenes get a compositional one too."""

    NAME = "scenes"
    TASKS = TASKS
    SCORER = "gqa"
    NOTE = "Synthetic: rendered scenes with questions from templates."
    Settings = ScenesSettings

    def __init__(self, cfg: Any = None) -> None:
        super().__init__(cfg)
        self._scenes: dict[str, Scene] = {}

    def read_records(self) -> Iterator[tuple[str, Record]]:
        for split in SPLITS:
            for index in range(self.settings.train_scenes if split == "train" else self.settings.test_scenes):
                rng = random.Random(stable_hash("scene", self.settings.seed, split, index))
                scene, name = draw_scene(rng, split), f"{split}-{index:06d}"
                image = f"{name}.png"
                self._scenes[image] = scene
                for task in TASKS:
                    question, answer = ask(scene, task, rng)
                    yield split, Record(f"{name}-{task}", image, question, (answer,), task)
                if split != "train":
                    question, answer, tasks = ask_composed(scene, rng)
                    yield split, Record(f"{name}-{COMPOSITIONAL}", image, question, (answer,), COMPOSITIONAL, tasks)

    def read_image(self, name: str) -> bytes:
        file = io.BytesIO()
        render(self._scenes[name]).save(file, "PNG")
        return file.getvalue()

    def image_stamp(self, name: str) -> str:
        return repr(self._scenes[name])
