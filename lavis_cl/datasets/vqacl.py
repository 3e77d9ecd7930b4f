"""VQACL (Zhang et al., CVPR 2023): VQA v2 in ten tasks by question type, on Karpathy's split."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from lavis.common.registry import registry

from lavis_cl.datasets.base import FolderBuilder, FolderSettings
from lavis_cl.datasets.readers import expecting
from lavis_cl.datasets.readers.vqa import read_karpathy_split, read_vqa
from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError
from lavis_cl.files import read_json

# task -> VQA v2's `question_type` values. Its 65th type, "how", is in no task.
_QUESTION_TYPES = {
    "recognition": "what; what are; what are the; what does the; what is; what is in the; what is on the; "
    "what is the; what is the name; what is this; which; who is",
    "location": "what room is; where are the; where is the",
    "judge": "are; are the; are there; are there any; are these; is; is it; is that a; is the; is there; is there a; "
    "is this; is this a; is this an; was",
    "commonsense": "can you; could; do; do you; does the; does this; has",
    "count": "how many; how many people are; how many people are in; what number is",
    "action": "are they; is he; is the man; is the person; is the woman; is this person; what is the man; "
    "what is the person; what is the woman",
    "color": "what color; what color are the; what color is; what color is the; what is the color of the",
    "type": "what kind of; what type of",
    "subcategory": "none of the above; what animal is; what brand; what sport is; what time",
    "causal": "why; why is the",
}
_TASK_BY_TYPE = {kind: task for task, kinds in _QUESTION_TYPES.items() for kind in kinds.split("; ")}


def task_of(question_type: str, question: str) -> str | None:
    task = _TASK_BY_TYPE.get(question_type)
    # The official action test set also holds questions like "Is this woman ...". Their rule is unpublished; this fits.
    opening = question.lower()[:13]
    return "action" if task == "judge" and (" men" in opening or " woman" in opening) else task


@dataclass
class VQACLSettings(FolderSettings):
    karpathy_split: str = "dataset_coco.json"
    image_filter: bool = True
    category_map: str = "ImgId_cate_map.json"


@registry.register_builder("vqacl")
class VQACLBuilder(FolderBuilder):
    NAME = "vqacl"
    TASKS = tuple(_QUESTION_TYPES)
    SCORER = "vqa"
    NOTE = "VQACL's tasks, reconstructed from the VQA v2 files."
    Settings = VQACLSettings

    def read_records(self) -> Iterator[tuple[str, Record]]:
        allowed = self._filtered_images() if self.settings.image_filter else None
        split_file = self.path(self.settings.karpathy_split)
        images = read_karpathy_split(split_file)
        for part in ("train2014", "val2014"):
            questions = self.path(f"v2_OpenEnded_mscoco_{part}_questions.json")
            for source in read_vqa(questions, self.path(f"v2_mscoco_{part}_annotations.json")):
                if source.image_id not in images:
                    raise UserError(f"image {source.image_id} of question {source.id} is not in {split_file}")
                split, image = images[source.image_id]
                task = task_of(source.kind, source.question)
                if task and (allowed is None or PurePath(image).stem in allowed):
                    yield split, Record(source.id, image, source.question, source.answers, task)

    def _filtered_images(self) -> set[str]:
        """VQACL's loaders keep an image only if its COCO category id is below 80, and the published counts show it."""
        path = self.path(self.settings.category_map)
        if not path.is_file():
            raise UserError(
                f"{path} is missing; get it from VQACL's repository, or set datasets.vqacl.image_filter=false"
            )
        with expecting(path, "VQACL's ImgId_cate_map.json"):
            return {image for image, category in read_json(path).items() if category < 80}
