"""Turns the rendered world into a benchmark."""

import hashlib
import io
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from lavis_cl.config.roles import RECORDED
from lavis_cl.config.settings import POSITIVE
from lavis_cl.datasets.base import ContinualBuilder
from lavis_cl.datasets.checksums import FileChecksums
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.regions import Regions
from lavis_cl.datasets.scenes.questions import TASKS, ask, ask_composed
from lavis_cl.datasets.scenes.world import CELL, Scene, draw_scene, occupied_cells, render
from lavis_cl.datasets.selection import SPLITS, CompositionalTest
from lavis_cl.datasets.settings import BuilderSettings
from lavis_cl.seeds import stable_hash

COMPOSED = "composed"


@dataclass
class ScenesSettings(BuilderSettings):
    seed: Annotated[int, RECORDED] = 0
    train_scenes: Annotated[int, RECORDED, POSITIVE] = 1000
    test_scenes: Annotated[int, RECORDED, POSITIVE] = 300  # and as many for validation
    regions: Annotated[bool, RECORDED] = False  # for a backbone that reads region features


class SceneImages(dict[str, Scene]):
    def __init__(self, encode: Callable[[Scene], bytes]) -> None:
        self._encode, self._files = encode, dict[str, bytes]()

    def read(self, name: str) -> bytes:
        if name not in self._files:
            self._files[name] = self._encode(self[name])
        return self._files[name]

    def checksums(self, names: Sequence[str], files: FileChecksums) -> list[str]:
        return [hashlib.sha256(self.read(name)).hexdigest() for name in names]


def _as_png(scene: Scene) -> bytes:
    render(scene).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _as_regions(scene: Scene) -> bytes:
    """Stands in for a detector. Each object is a region, whose features are its cell of the picture at half size."""
    picture, cells = render(scene), sorted(occupied_cells(scene))
    random.Random(scene.variation).shuffle(cells)  # or a region's number would tell its place
    boxes = [(x * CELL, y * CELL, (x + 1) * CELL, (y + 1) * CELL) for y, x in cells]
    features = np.stack([np.asarray(picture.reduce(2, box)).ravel() / 255 for box in boxes])
    return Regions(features - features.mean(1, keepdims=True), np.array(boxes), np.array(picture.size)).to_bytes()


class ScenesBuilder(ContinualBuilder):
    """Every scene gets one question of each task. Validation and test scenes get a compositional one too."""

    NAME = "scenes"
    TASKS = TASKS
    SCORER = "gqa"
    Settings = ScenesSettings
    images: SceneImages

    def locate_sources(self) -> None:
        self.images = SceneImages(_as_regions if self.settings.regions else _as_png)
        self.regions = self.images if self.settings.regions else None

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
