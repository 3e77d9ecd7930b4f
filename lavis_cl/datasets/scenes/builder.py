"""Turns the rendered world into a benchmark."""

import hashlib
import io
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from lavis_cl.config.roles import RECORDED
from lavis_cl.config.settings import POSITIVE
from lavis_cl.datasets.base import ContinualBuilder
from lavis_cl.datasets.checksums import FileChecksums
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.scenes.questions import TASKS, ask, ask_composed
from lavis_cl.datasets.scenes.world import Scene, draw_scene, render
from lavis_cl.datasets.selection import SPLITS, CompositionalTest
from lavis_cl.datasets.settings import BuilderSettings
from lavis_cl.seeds import stable_hash

COMPOSED = "composed"


@dataclass
class ScenesSettings(BuilderSettings):
    seed: Annotated[int, RECORDED] = 0
    train_scenes: Annotated[int, RECORDED, POSITIVE] = 1000
    test_scenes: Annotated[int, RECORDED, POSITIVE] = 300  # and as many for validation


class SceneImages(dict[str, Scene]):
    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}

    def read(self, name: str) -> bytes:
        if name not in self._files:
            render(self[name]).save(file := io.BytesIO(), "PNG")
            self._files[name] = file.getvalue()
        return self._files[name]

    def checksums(self, names: Sequence[str], files: FileChecksums) -> list[str]:
        return [hashlib.sha256(self.read(name)).hexdigest() for name in names]


class ScenesBuilder(ContinualBuilder):
    """Every scene gets one question of each task. Validation and test scenes get a compositional one too."""

    NAME = "scenes"
    TASKS = TASKS
    SCORER = "gqa"
    Settings = ScenesSettings
    images: SceneImages

    def locate_sources(self) -> None:
        self.images = SceneImages()

    def describe(self) -> dict[str, Any]:
        return {"note": "Synthetic: rendered scenes with questions from templates."}

    def read_records(self) -> Iterator[tuple[str, Record]]:
        return ((split, record) for split in SPLITS for record in self._ask(split) if record.task != COMPOSED)

    def read_compositional(self, split: str) -> dict[str, CompositionalTest]:
        records = [record for record in self._ask(split) if record.task == COMPOSED]
        return {COMPOSED: CompositionalTest(records, self.images, self.SCORER)}

    def _ask(self, split: str) -> Iterator[Record]:
        for index in range(self.settings.train_scenes if split == "train" else self.settings.test_scenes):
            rng = random.Random(stable_hash("scene", self.settings.seed, split, index))
            scene, name = draw_scene(rng, split), f"{split}-{index:06d}"
            image = f"{name}.png"
            self.images[image] = scene
            for task in TASKS:
                question, answer = ask(scene, task, rng)
                yield Record(f"{name}-{task}", image, question, (answer,), task)
            question, answer, tasks = ask_composed(scene, rng)
            yield Record(f"{name}-compositional", image, question, (answer,), COMPOSED, tasks)
