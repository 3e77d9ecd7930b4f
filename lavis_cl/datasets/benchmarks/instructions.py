"""What CoIN, UCIT and MLLM-DCL share: a folder for each task, with LLaVA's training and test files.

The tasks' folders lie in `root`, or in its `Instructions_Original/`, `Instruction_Original/` or `instructions/`. The
questions already end with an instruction, so `model.instruction` is not added. As in the official code, a truncated
JPEG is read as far as it goes, and a turn with several `<image>` shows its image once.

Any counts that `prepare` prints as published are rounded and second-hand.
"""

import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from lavis_cl.config.roles import FREE, RECORDED
from lavis_cl.config.settings import POSITIVE
from lavis_cl.datasets.benchmarks.official_files import expecting
from lavis_cl.datasets.files.conversations import conversation_in
from lavis_cl.datasets.files.rows import Row
from lavis_cl.datasets.reading import Data, FolderReader
from lavis_cl.datasets.records import NO_IMAGE, Record
from lavis_cl.datasets.settings import FolderSettings
from lavis_cl.datasets.sources import Entry, FileImage, TolerantFileImage
from lavis_cl.errors import UserError
from lavis_cl.metrics.answers import fewest_references
from lavis_cl.storage.files import read_json

_PLACE = "<image>"


@dataclass(frozen=True)
class InstructionTask:
    scorer: str
    train: str = "train.json"
    test: str = "test.json"
    aliases: tuple[str, ...] = ()  # other names of its folder
    answer_tokens: int = 128


@dataclass(frozen=True)
class InstructionSettings(FolderSettings):
    images: Annotated[str, FREE] = "."
    instructions: Annotated[str | None, FREE] = None
    """The folder that holds the tasks' folders. By default, one of the usual ones."""
    max_answer_tokens: Annotated[int | None, RECORDED, POSITIVE] = None
    """The most tokens in an answer, in place of each task's official limit."""


class InstructionReader(FolderReader):
    """Texts are taken as they stand, with the instructions that they end in."""

    TITLE: ClassVar[str]
    TASKS: ClassVar[Mapping[str, InstructionTask]]
    Settings = InstructionSettings

    def read(self) -> Data:
        splits: dict[str, list[Entry]] = {"train": [], "test": []}
        for task in filter(self.is_chosen, self.TASKS):
            for split, read in (("train", self._training), ("test", self._test)):
                if path := self.need_for(split, *self.places(task, getattr(self.TASKS[task], split))):
                    with expecting(path, f"{self.TITLE}'s {split} file"):
                        splits[split] += read(task, path)
        return Data(
            tasks=list(self.TASKS),
            splits=splits,
            scorer={name: task.scorer for name, task in self.TASKS.items()},
            # A training file has one answer, where a test may have ten votes.
            train_scorers={name: "gqa" for name, task in self.TASKS.items() if fewest_references(task.scorer) > 1},
            answer_tokens={n: self.settings.max_answer_tokens or task.answer_tokens for n, task in self.TASKS.items()},
            note=self.note(),
        )

    def note(self) -> str:
        return f"{self.TITLE}, with {'one scorer for all tasks' if self.settings.scorer else 'its official scorers'}."

    def places(self, task: str, file: str) -> list[str]:
        """Where a task's file may be."""
        usual = ["Instructions_Original", "Instruction_Original", "instructions", ""]
        parents = [self.settings.instructions] if self.settings.instructions else usual
        return [posixpath.join(parent, name, file) for parent in parents for name in (task, *self.TASKS[task].aliases)]

    def image(self, task: str, file: Path, typed: str) -> tuple[str, FileImage]:
        """Its name and its file, from what a record of `file` says."""
        name = posixpath.normpath(typed)
        return name, TolerantFileImage.at(self.image_folder, name)

    def question(self, task: str, entry: dict[str, Any]) -> str:
        """For an entry of the task's test file."""
        return _without_places(entry["text"])

    def references(self, task: str, entries: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
        """For each entry of the task's test file."""
        for number, entry in enumerate(entries, 1):
            key = "answer_bbox" if "answer_bbox" in entry else "answer"
            if key == "answer_bbox" and isinstance(entry[key], list):
                yield (f"[{','.join(map(str, entry[key]))}]",)
            elif type(entry[key]) in (str, int, float):
                yield (str(entry[key]),)
            else:
                raise UserError(f"{task}'s test file, record {number}: '{key}' must be one text or number")

    def _training(self, task: str, path: Path) -> Iterator[Entry]:
        for number, fields in enumerate(read_json(path), 1):
            where = f"{path}, record {number}"
            turns = [_with_one_place(turn) for turn in fields["conversations"]]
            chat = conversation_in(Row(where, {"conversations": turns}))
            if not chat or not chat.turns[-1].answer:
                raise UserError(f"{where}: the conversation must end with an answer")
            first, *later = chat.turns
            name, image = self._image_of(task, path, fields, where, chat.shows_image)
            id, answers = f"{task}/train/{number}", (first.answer,)
            record = Record(id, name, first.question, answers, task, follow_ups=tuple(later), instruction="")
            yield Entry(record, image, where)

    def _test(self, task: str, path: Path) -> Iterator[Entry]:
        entries, uses = read_json(path), Counter[str]()
        for fields, answers in zip(entries, self.references(task, entries), strict=True):
            id, where = f"{task}/{fields['question_id']}", f"{path}, question {fields['question_id']}"
            uses[id] += 1  # an id may name the image, and so come again
            question = self.question(task, fields)
            name, image = self._image_of(task, path, fields, where, _PLACE in fields["text"])
            record = Record(id if uses[id] == 1 else f"{id}#{uses[id]}", name, question, answers, task, instruction="")
            yield Entry(record, image, where)

    def _image_of(
        self, task: str, file: Path, fields: dict[str, Any], where: str, is_shown: bool
    ) -> tuple[str, FileImage | None]:
        if fields.get("image"):
            return self.image(task, file, fields["image"])
        if is_shown:
            raise UserError(f"{where}: the text has an <image>, and the field 'image' is missing or empty")
        return NO_IMAGE, None


def _without_places(text: str) -> str:
    return text.replace(_PLACE, "").strip()


def _with_one_place(turn: dict[str, Any]) -> dict[str, Any]:
    """LLaVA's loader shows the image once, before the text, however often and wherever a turn has a place for it."""
    text = turn.get("value")
    if isinstance(text, str) and _PLACE in text and turn.get("from") == "human":
        return turn | {"value": f"{_PLACE}\n{_without_places(text)}"}
    return turn
