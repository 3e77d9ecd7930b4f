"""Five synthetic tasks, whose images are drawn on first use: `shape`, `color`, `count`, `location` and `judge`.

A scene has two groups of one to four objects, which differ in shape, colour and corner. Each test scene also has a
question such as "How many red things are at the top left?". Those make up the compositional test `composed`. The
scorer is `gqa`.
"""

import io
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from lavis_cl.config.roles import RECORDED
from lavis_cl.config.settings import POSITIVE
from lavis_cl.datasets.benchmarks.scenes.questions import TASKS, ask, ask_composed
from lavis_cl.datasets.benchmarks.scenes.world import CELL, Scene, draw_scene, occupied_cells, render
from lavis_cl.datasets.reading import SPLITS, Data, ExtraTest, Reader
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.regions import Regions
from lavis_cl.datasets.settings import DataSettings
from lavis_cl.datasets.sources import Entry
from lavis_cl.seeds import stable_hash

COMPOSED = "composed"


@dataclass(frozen=True)
class ScenesSettings(DataSettings):
    seed: Annotated[int, RECORDED] = 0
    """Chooses the scenes and their questions."""
    train_scenes: Annotated[int, RECORDED, POSITIVE] = 1000
    """The number of training images. Each has one question of every task."""
    test_scenes: Annotated[int, RECORDED, POSITIVE] = 300
    """The number of test images, and of validation images."""
    regions: Annotated[bool, RECORDED] = False
    """Whether a scene comes as region features, for a backbone that reads those."""

    @property
    def reads_regions(self) -> bool:
        return self.regions


@dataclass(eq=False)
class SceneImage:
    scene: Scene
    as_regions: bool

    @cached_property
    def _bytes(self) -> bytes:
        return _as_regions(self.scene) if self.as_regions else _as_png(self.scene)

    def read(self) -> bytes:
        return self._bytes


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


class Scenes(Reader):
    """Every scene gets one question of each task. Validation and test scenes get a compositional one too."""

    Settings = ScenesSettings

    def read(self) -> Data:
        every = {split: list(self._entries(split)) for split in SPLITS}
        composed = {split: [e for e in every[split] if e.record.task == COMPOSED] for split in ("val", "test")}
        return Data(
            tasks=TASKS,
            splits={split: [e for e in every[split] if e.record.task != COMPOSED] for split in SPLITS},
            scorer="gqa",
            note="Synthetic: rendered scenes with questions from templates.",
            extra_tests={COMPOSED: ExtraTest(composed, "gqa")},
        )

    def _entries(self, split: str) -> Iterator[Entry]:
        for index in range(self.settings.train_scenes if split == "train" else self.settings.test_scenes):
            rng = random.Random(stable_hash("scene", self.settings.seed, split, index))
            scene, name = draw_scene(rng, split), f"{split}-{index:06d}"
            image = SceneImage(scene, self.settings.regions)
            for task in TASKS:
                question, answer = ask(scene, task, rng)
                yield Entry(Record(f"{name}-{task}", f"{name}.png", question, (answer,), task), image)
            question, answer, tasks = ask_composed(scene, rng)
            yield Entry(Record(f"{name}-compositional", f"{name}.png", question, (answer,), COMPOSED, tasks), image)
