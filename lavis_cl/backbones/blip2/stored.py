"""What either stack reads from a stored BLIP-2 before it builds one."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lavis_cl.backbones.hub import HubCheckpoint
from lavis_cl.errors import UserError
from lavis_cl.storage.files import read_json


def read_config(checkpoint: HubCheckpoint, source: str, language: str) -> dict[str, Any]:
    """The config.json of a whole BLIP-2, whose language model must be `language`."""
    config = read_json(checkpoint.folder / "config.json")
    config["text_config"] = config.get("text_config") or {}
    found = config.get("model_type"), config["text_config"].get("model_type", "opt")
    if found != ("blip-2", language):
        kind = f"BLIP-2 with {found[1]}" if found[0] == "blip-2" else f"a '{found[0]}' model"
        raise UserError(f"{source} is {kind}, and this model.arch needs BLIP-2 with {language}")
    return config


def resized_positions(positions: Tensor, patches: int) -> Tensor:
    """(1, 1 + any square, width) -> (1, 1 + patches, width). The class token's position stays as it is."""
    side = math.isqrt(max(positions.shape[1] - 1, 1)) if positions.ndim == 3 else 0
    if side**2 == patches or positions.shape[:-1] != (1, 1 + side**2):  # the loader names a misshapen one
        return positions
    first, grid = positions.float().split([1, side**2], dim=1)
    grid = F.interpolate(grid.unflatten(1, (side, side)).permute(0, 3, 1, 2), math.isqrt(patches), mode="bicubic")
    return torch.cat([first, grid.permute(0, 2, 3, 1).flatten(1, 2)], dim=1)
