"""A copy of the model at a task's best step, which a snapshot can hold."""

from copy import deepcopy
from typing import Any

from torch import Tensor

from lavis_cl.models.continual import ContinualModel

BEST = "best/"  # starts its keys in a snapshot


def copy_of(model: ContinualModel) -> dict[str, Any]:
    """All that it has learned, on the CPU and under the keys of a snapshot."""
    state = {f"{BEST}state/{key}": value for key, value in model.method.export_state().items()}
    state |= {f"{BEST}tensors/{key}": tensor for key, tensor in model.learned_tensors().items()}
    return {key: v.to("cpu", copy=True) if isinstance(v, Tensor) else deepcopy(v) for key, v in state.items()}


def go_back(model: ContinualModel, copy: dict[str, Any]) -> None:
    for key, tensor in model.learned_tensors().items():
        tensor.copy_(copy[f"{BEST}tensors/{key}"])
    start = f"{BEST}state/"
    model.method.restore_state({key.removeprefix(start): v for key, v in copy.items() if key.startswith(start)})
