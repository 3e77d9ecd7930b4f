"""MLLM-DCL (Zhao et al., 2025): remote sensing, medicine, driving, science and finance.

The folders `RS`, `Med`, `AD`, `Sci` and `Fin` each have `train.json`, `test.json` and `images/`. Each has its `dcl_`
scorer. As in the official tests, the test questions of `Med` and `Fin` get an instruction.
"""

from pathlib import Path
from typing import Any

from lavis_cl.datasets.benchmarks.instructions import InstructionReader, InstructionTask
from lavis_cl.datasets.sources import FileImage, TolerantFileImage

_TASKS = {
    "RS": InstructionTask("dcl_rs_ad"),
    "Med": InstructionTask("dcl_med"),
    "AD": InstructionTask("dcl_rs_ad"),
    "Sci": InstructionTask("dcl_sci"),
    "Fin": InstructionTask("dcl_fin"),
}


class MllmDcl(InstructionReader):
    TITLE = "MLLM-DCL"
    TASKS = _TASKS

    def question(self, task: str, entry: dict[str, Any]) -> str:
        """The official tests of two tasks add an instruction that the files lack. Fin's follows from the reference."""
        text = super().question(task, entry)
        if task == "Med":
            return f"{text} Answer the question with a single word (or phrase)."
        if task == "Fin" and entry["answer"] in ("Yes", "No"):
            return f"{text} Only answer with yes or no directly."
        if task == "Fin":
            return f"{text} Answer with the given letter directly, e.g., A, B, C, D."
        return text

    def image(self, task: str, file: Path, typed: str) -> tuple[str, FileImage]:
        """Each task's folder is the root of its images."""
        name, image = super().image(task, file, f"{task}/{typed}")
        return name, TolerantFileImage.at(file.parent, typed) if self.settings.images == "." else image
