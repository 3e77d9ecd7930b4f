"""bf16 at the speed of fp32, on a CPU that has no instructions for it."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_PRODUCTS = ("mm", "addmm", "bmm", "convolution")


def emulated(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """As a GPU multiplies: the factors are in bf16, the sums are taken in fp32, and the result is rounded to bf16."""
    if function.overloadpacket.__name__ not in _PRODUCTS or arguments[0].dtype != torch.bfloat16:
        return function(*arguments, **keywords)
    return function(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments), **keywords).bfloat16()


class Emulation(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return emulated(function, arguments, keywords or {})
