"""The runner's side of `methods.TaskData`."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from lavis.common.dist_utils import get_world_size
from torch import Tensor, nn

from lavis_cl.datasets.records import Record
from lavis_cl.datasets.shards import ShardSet
from lavis_cl.errors import UserError
from lavis_cl.methods.base import Batch
from lavis_cl.models.continual import ContinualModel
from lavis_cl.runners.batches import BatchSource

T = TypeVar("T")


class CurrentTask:
    def __init__(self, name: str, shards: ShardSet, model: ContinualModel, source: BatchSource) -> None:
        self.name = name
        self.records: Sequence[Record] = shards.records
        self.fitted_parameters = 0
        self._images = shards.images
        self._model = model
        self._source = source

    def map(self, function: Callable[[Batch], list[T]], records: Sequence[Record], description: str) -> list[T]:
        return self._source.map(self._model.autocast()(function), self._images, records, f"{self.name}: {description}")

    def fit(self, module: nn.Module, losses: Iterable[Tensor], learning_rate: float) -> None:
        module.requires_grad_(True).train()
        self.fitted_parameters += sum(parameter.numel() for parameter in module.parameters())
        optimizer = torch.optim.Adam(module.parameters(), lr=learning_rate, fused=True)
        for step, loss in enumerate(losses, 1):
            if not loss.isfinite():
                raise UserError(
                    f"task '{self.name}', step {step}: the loss of {type(module).__name__} is {loss.item()}"
                )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        module.requires_grad_(False).eval()
        if get_world_size() > 1:  # all ranks took the same steps, but GPU kernels do not round alike
            for tensor in module.state_dict().values():
                dist.broadcast(tensor, src=0)
