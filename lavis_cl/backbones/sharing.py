"""Cross-attention without repeated work. LAVIS projects the source again for every beam, step and expert."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class RememberingLinear(nn.Linear):
    """A frozen layer that projects the same tensor only once in a row."""

    _last: tuple[Tensor, int, Tensor] | None = None  # the input, its count of changes in place, and the output

    def forward(self, input: Tensor) -> Tensor:
        if input.is_inference() or (torch.is_grad_enabled() and input.requires_grad):
            self._last = None
            return self._project(input)
        if self._last is None or self._last[0] is not input or self._last[1] != input._version:
            self._last = (input, input._version, self._project(input))
        return self._last[2]

    def _project(self, input: Tensor) -> Tensor:
        """A Q-Former in fp32 reads features in bf16."""
        return super().forward(input.to(self.weight.dtype))


def remember_projections(root: nn.Module, *name_endings: str) -> None:
    for name, layer in root.named_modules():
        if name.endswith(name_endings):
            layer.__class__ = RememberingLinear


@contextmanager
def beams_share_source(cross_attentions: Iterable[nn.Module], beams: int) -> Iterator[None]:
    """Lets `beams` rows of decoder states attend to one row of the source, which so needs no copies.

    Cross-attention treats each position on its own, so a sample's beams can pass for positions of a single row.
    """

    def fold(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        states, *others = inputs
        return states.reshape(len(states) // beams, -1, states.shape[-1]), *others

    def unfold(layer: nn.Module, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        states, *others = outputs
        return states.reshape(len(states) * beams, -1, states.shape[-1]), *others

    with ExitStack() as hooks:
        for attention in cross_attentions:
            hooks.enter_context(attention.register_forward_pre_hook(fold))
            hooks.enter_context(attention.register_forward_hook(unfold))
        yield
