"""UCIT (Guo et al., ACL 2025): six tasks that LLaVA's own tuning has not seen, two of them captioning."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePath
from typing import Any, ClassVar

from lavis_cl.datasets.instructions import InstructionBuilder, InstructionTask
from lavis_cl.datasets.readers import expecting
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


class UCITBuilder(InstructionBuilder):
    NAME = "ucit"
    TITLE = "UCIT"
    BY_TASK = _TASKS
    TASKS = tuple(_TASKS)
    PUBLISHED_COUNTS: ClassVar = {
        "train": dict(zip(_TASKS, ("24k", "40k", "40k", "30k", "40k", "40k"), strict=True)),
        "test": dict.fromkeys(_TASKS, 3000),
    }

    def locate_sources(self) -> None:
        super().locate_sources()
        if self.settings.images == "." and self.watch(self.path("datasets")).is_dir():
            self.images.folder = self.path("datasets")
        self._image_folder = cache(self._find_image_folder)

    def _find_image_folder(self, task: str, typed: str) -> str:
        """The files and the download do not always use the same name for it."""
        names = (task, *_TASKS[task].aliases)
        present = (name for name in (typed, *names) if self.watch(self.images.folder / name).is_dir())
        return next(present, typed) if typed in names else typed

    def image_name(self, task: str, file: Path, typed: str) -> str:
        first, slash, rest = super().image_name(task, file, typed).partition("/")
        return self._image_folder(task, first) + slash + rest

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

    def describe(self) -> dict[str, Any]:
        leak = " ArxivQA's test prompts have a rationale that often states the answer." * ("ArxivQA" in self.tasks)
        return {"note": super().describe()["note"] + leak}
