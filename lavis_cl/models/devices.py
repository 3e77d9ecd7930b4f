"""The device and the precision that a model runs in."""

import os

import torch

from lavis_cl.errors import UserError


def choose_device(setting: str) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    # Under SLURM, LAVIS's `init_distributed_mode` chooses the GPU itself, and there is no LOCAL_RANK.
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device() if torch.cuda.is_initialized() else 0))
    if index >= count:
        raise UserError(f"process {index} needs a GPU, and PyTorch sees {count}; start fewer, or set run.device=cpu")
    return torch.device("cuda", index)


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    """There is no fp16: Flan-T5 overflows in it."""
    gpu_has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    if setting == "bf16" and device.type == "cuda" and not gpu_has_bf16:
        raise UserError("this GPU has no bf16; set run.precision=auto")
    return torch.bfloat16 if setting == "bf16" or (setting == "auto" and gpu_has_bf16) else torch.float32
