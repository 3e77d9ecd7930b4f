"""Tensors as bytes."""

from collections.abc import Mapping

from safetensors.torch import save
from torch import Tensor


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """In safetensors' format, which refuses tensors that share memory, as an LSTM's do on a GPU."""
    return save({key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()})
