"""CoIN (Chen et al., NeurIPS 2024): eight data sets, learned one after another.

The tasks are `ScienceQA`, `TextVQA`, `ImageNet`, `GQA`, `VizWiz`, `Grounding`, `VQAv2` and `OCRVQA`. VizWiz and VQAv2
are scored by `exact`, and each other task by its `coin_` scorer. Each folder has `train.json`, and `test.json` or
`val.json`. An answer may have 128 or 1,024 tokens, as in each official test. Many of OCR-VQA's links have rotted, so
you may need `skip_missing_images`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Annotated, Any, ClassVar

from lavis_cl.config.roles import FREE
from lavis_cl.datasets.benchmarks.instructions import InstructionReader, InstructionSettings, InstructionTask
from lavis_cl.datasets.benchmarks.official_files import expecting
from lavis_cl.errors import UserError
from lavis_cl.storage.files import read_json

_TASKS = {
    "ScienceQA": InstructionTask("coin_scienceqa", answer_tokens=1024),
    "TextVQA": InstructionTask("coin_textvqa", test="val.json"),
    "ImageNet": InstructionTask("coin_imagenet", answer_tokens=1024),
    "GQA": InstructionTask("coin_gqa"),
    "VizWiz": InstructionTask("exact", test="val.json"),
    "Grounding": InstructionTask("coin_grounding", answer_tokens=1024),
    "VQAv2": InstructionTask("exact", test="val.json", answer_tokens=1024),
    "OCRVQA": InstructionTask("coin_ocrvqa", aliases=("OCR-VQA",)),
}
_COUNTS = {"train": "12k 34k 129k 72k 20k 55k 82k 165k", "test": "4k 5k 5k 12k 4-8k 31k 107k 100k"}


@dataclass(frozen=True)
class CoINSettings(InstructionSettings):
    scienceqa_answers: Annotated[str, FREE] = "problems.json"
    """ScienceQA's own file, from which the official scorer takes its references."""
    textvqa_answers: Annotated[str, FREE] = "TextVQA_0.5.1_val.json"
    """The same for TextVQA."""
    gqa_answers: Annotated[str, FREE] = "testdev_balanced_questions.json"
    """The same for GQA."""


class CoIN(InstructionReader):
    TITLE = "CoIN"
    TASKS = _TASKS
    Settings = CoINSettings
    PUBLISHED_COUNTS: ClassVar = {split: dict(zip(_TASKS, n.split(), strict=True)) for split, n in _COUNTS.items()}

    def references(self, task: str, entries: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
        """The test file's own answers serve where an original is absent, except for TextVQA's ten."""
        key = f"{task.lower()}_answers"
        name = getattr(self.settings, key, None)
        path = name and self.find(name, f"{task}/{name}", f"{task}/data/{name}", *self.places(task, name))
        if not path:
            if name and (task == "TextVQA" or name != getattr(CoINSettings, key) or "answer" not in entries[0]):
                raise UserError(f"{self.root} has no {name}, with {task}'s answers; {self.key}.{key} can name it")
            return super().references(task, entries)
        with expecting(path, f"{task}'s file of answers for these questions"):
            original, ids = read_json(path), [str(entry["question_id"]) for entry in entries]
            if task == "ScienceQA":
                return iter([(ascii_uppercase[original[id]["answer"]],) for id in ids])
            if task == "GQA":
                return iter([(original[id]["answer"],) for id in ids])
            votes = {str(question["question_id"]): question["answers"] for question in original["data"]}
            return iter([tuple(votes[id]) for id in ids])
