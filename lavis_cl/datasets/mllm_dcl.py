"""MLLM-DCL (Zhao et al., 2025): remote sensing, medicine, driving, science and finance."""

from pathlib import Path

from lavis_cl.datasets.instructions import InstructionBuilder, InstructionTask

_TASKS = {
    "RS": InstructionTask("dcl_rs_ad"),
    "Med": InstructionTask("dcl_med"),
    "AD": InstructionTask("dcl_rs_ad"),
    "Sci": InstructionTask("dcl_sci"),
    "Fin": InstructionTask("dcl_fin"),
}


class MllmDclBuilder(InstructionBuilder):
    NAME = "mllm_dcl"
    TITLE = "MLLM-DCL"
    BY_TASK = _TASKS
    TASKS = tuple(_TASKS)

    def image_name(self, task: str, file: Path, typed: str) -> str:
        """Each task's folder is the root of its images."""
        name = super().image_name(task, file, f"{task}/{typed}")
        if self.settings.images == ".":
            self.images.elsewhere[name] = file.parent / typed
        return name
