"""UCIT (Guo et al., ACL 2025): six tasks that LLaVA's own tuning has not seen, two of them captioning.

The tasks are `ImageNet-R`, `ArxivQA`, `VizWiz`, `IconQA`, `CLEVR-Math` and `Flickr30k`, each tested on
`test_3000.json`. ArxivQA and CLEVR-Math train on `train_4w.json`, Flickr30k on `train_brief_4w.json`, and the others
on `train.json`. VizWiz and Flickr30k are scored by `captions`, and the others by `exact`. The caption tasks also need
`val_coco_type_3000.json`, in the order of the questions, since the official scorer pairs them by place. ArxivQA's test
prompts hold a rationale that often states the answer.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, ClassVar

from lavis_cl.datasets.benchmarks.instructions import InstructionReader, InstructionTask
from lavis_cl.datasets.benchmarks.official_files import expecting
from lavis_cl.datasets.sources import FileImage
from lavis_cl.errors import UserError
from lavis_cl.metrics.scorers import CAPTIONS
from lavis_cl.storage.files import read_json

_TEST = "test_3000.json"
_TASKS = {
    "ImageNet-R": InstructionTask("exact", "train.json", _TEST),
    "ArxivQA": InstructionTask("exact", "train_4w.json", _TEST),
    "VizWiz": InstructionTask(CAPTIONS, "train.json", _TEST, ("VizWiz-caption",)),
    "IconQA": InstructionTask("exact", "train.json", _TEST),
    "CLEVR-Math": InstructionTask("exact", "train_4w.json", _TEST, ("CLEVR",)),
    "Flickr30k": InstructionTask(CAPTIONS, "train_brief_4w.json", _TEST, ("Flickr30k-cap",)),
}


class UCIT(InstructionReader):
    TITLE = "UCIT"
    TASKS = _TASKS
    PUBLISHED_COUNTS: ClassVar = {
        "train": dict(zip(_TASKS, ("24k", "40k", "40k", "30k", "40k", "40k"), strict=True)),
        "test": dict.fromkeys(_TASKS, 3000),
    }

    @cached_property
    def image_folder(self) -> Path:
        has_own = self.settings.images == "." and self.watch(self.path("datasets")).is_dir()
        return self.path("datasets" if has_own else self.settings.images).absolute()

    @cached_property
    def _folders(self) -> set[str]:
        folder = self.watch(self.image_folder)
        return {path.name for path in folder.glob("*") if path.is_dir()}

    def image(self, task: str, file: Path, typed: str) -> tuple[str, FileImage]:
        """The files and the download do not always use the same name for a task's image folder."""
        first, slash, rest = posixpath.normpath(typed).partition("/")
        names = (task, *_TASKS[task].aliases)
        if first in names:
            first = next((name for name in (first, *names) if name in self._folders), first)
        return super().image(task, file, first + slash + rest)

    def references(self, task: str, entries: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
        """The official scorer pairs the n-th question with the captions of image n, whatever its id."""
        if _TASKS[task].scorer != CAPTIONS:
            return super().references(task, entries)
        path, captions = self.need(*self.places(task, "val_coco_type_3000.json")), defaultdict(list)
        with expecting(path, "a file of captions in COCO's format"):
            content = read_json(path)
            for annotation in content["annotations"]:
                captions[annotation["image_id"]].append(annotation["caption"])
            names = {one["id"]: PurePath(one["file_name"]).name for one in content["images"] if "file_name" in one}
        known = set(names.values())
        for number, entry in enumerate(entries, 1):
            own = PurePath(entry["image"]).name
            if number not in captions or (names.get(number) != own and own in known):
                raise UserError(
                    f"image {number} of {path} is not that of question {number} in {_TEST}; keep their order"
                )
        return (tuple(captions[number]) for number in range(1, len(entries) + 1))

    def note(self) -> str:
        leak = " ArxivQA's test prompts have a rationale that often states the answer."
        return super().note() + (leak if self.is_chosen("ArxivQA") else "")
