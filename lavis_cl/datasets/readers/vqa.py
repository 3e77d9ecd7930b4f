"""VQA v2's question and annotation files, and Karpathy's split of COCO."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lavis_cl.datasets.readers import SourceQuestion, expecting
from lavis_cl.errors import UserError
from lavis_cl.files import read_json


def _answer_only(entry: dict[str, Any]) -> Any:
    """Keeps VQA v2's 6.6 million answer objects from being in memory together."""
    return sys.intern(entry["answer"]) if isinstance(entry.get("answer"), str) else entry


def read_vqa(questions_file: Path, annotations_file: Path) -> Iterator[SourceQuestion]:
    with expecting(questions_file, "a VQA v2 question file"):
        texts = {entry["question_id"]: entry["question"] for entry in read_json(questions_file)["questions"]}
    with expecting(annotations_file, "a VQA v2 annotation file"):
        for entry in read_json(annotations_file, object_hook=_answer_only)["annotations"]:
            id, answers = entry["question_id"], tuple(entry["answers"])
            if id not in texts:
                raise UserError(
                    f"question {id} of {annotations_file} is not in {questions_file}, or is annotated twice"
                )
            if len(answers) < 2 or not all(isinstance(answer, str) for answer in answers):
                raise UserError(f"question {id} of {annotations_file} needs several answers, each of them text")
            yield SourceQuestion(str(id), str(entry["image_id"]), texts.pop(id), answers, entry["question_type"])
    if texts:
        raise UserError(f"question {next(iter(texts))} of {questions_file} has no annotation in {annotations_file}")


def read_karpathy_split(path: Path) -> dict[str, tuple[str, str]]:
    """COCO image id -> (split, path under the image folder). `restval` counts as train."""
    splits = {"train": "train", "restval": "train", "val": "val", "test": "test"}
    with expecting(path, "Karpathy's dataset_coco.json"):
        return {
            str(image["cocoid"]): (splits[image["split"]], f"{image['filepath']}/{image['filename']}")
            for image in read_json(path)["images"]
        }
