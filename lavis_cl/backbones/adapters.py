"""Named LoRA adapters on a frozen backbone. The only place that decides which are active and which train."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lavis_cl.config.roles import ADAPTERS, TRAINING
from lavis_cl.config.settings import BELOW_ONE, POSITIVE


@dataclass
class LoraSettings:
    rank: Annotated[int, ADAPTERS, POSITIVE] = 64
    scale: Annotated[float, ADAPTERS, POSITIVE] = 0.1
    dropout: Annotated[float, TRAINING, BELOW_ONE] = 0.1

    def for_peft(self, layers: Sequence[str]) -> LoraConfig:
        alpha = self.scale * self.rank
        return LoraConfig(r=self.rank, lora_alpha=alpha, lora_dropout=self.dropout, target_modules=list(layers))


@torch.no_grad()
def blend(targets: Iterable[Tensor], sources: Iterable[Tensor], keep: float) -> None:
    """One step of a moving average: target <- keep * target + (1 - keep) * source."""
    for target, source in zip(targets, sources, strict=True):
        target.lerp_(source, 1 - keep)


class Adapters:
    """A layer with an active adapter computes W x + scale * B A dropout(x).

    An adapter is *active* inside `use`, and *trainable* after `train_only`. The two are independent, which peft's own
    `set_adapter` does not allow: it unfreezes whatever it activates.
    """

    def __init__(
        self,
        root: nn.Module,
        layer_names: Sequence[str],
        settings: LoraSettings,
        stored_name: Callable[[str], str] = str,
    ) -> None:
        """`stored_name` turns a layer's name in `root` into its name in the keys of `parameters`."""
        self.names: list[str] = []
        self._root = root
        self._layer_names = list(layer_names)
        self._settings = settings
        self._stored_name = stored_name
        self._layers: dict[str, LoraLayer] = {}
        self._active: tuple[str, ...] = ()
        self._trainable: tuple[str, ...] = ()

    def add(self, name: str, copy_of: str | None = None) -> None:
        """Adds a frozen, inactive adapter in fp32. Unless it is a copy, it starts out changing nothing."""
        if name in self.names:
            raise ValueError(f"adapter {name!r} exists already")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Already found a `peft_config`")
            inject_adapter_in_model(self._settings.for_peft(self._layer_names), self._root, adapter_name=name)
        modules = self._root.named_modules()
        self._layers = {self._stored_name(path): layer for path, layer in modules if isinstance(layer, LoraLayer)}
        self.names.append(name)
        for parameter in self.parameters(name).values():
            parameter.data = parameter.data.float()
        if copy_of is not None:
            self.blend(name, copy_of, keep=0)
        self._activate(self._active)
        self.train_only(*self._trainable)

    def parameters(self, name: str) -> dict[str, nn.Parameter]:
        """The adapter's A and B matrices, under peft's key names."""
        keys = [f"{path}.{factor}.weight" for path in self._layers for factor in ("lora_A", "lora_B")]
        return {key: self._parameter(name, key) for key in keys}

    def vector(self, name: str) -> Tensor:
        """All of `parameters` in one dimension. Gradients flow through it."""
        return nn.utils.parameters_to_vector(self.parameters(name).values())

    def blend(self, target: str, source: str, keep: float) -> None:
        """Moves the adapter `target` towards `source`, each factor on its own. `keep=0` copies."""
        blend(self.parameters(target).values(), self.parameters(source).values(), keep)

    def train_only(self, *names: str) -> None:
        """Makes these adapters trainable and freezes all others."""
        self._trainable = names
        for name in self.names:
            for parameter in self.parameters(name).values():
                parameter.requires_grad_(name in names)
                parameter.grad = None
        self.set_dropout(self._root.training)

    def set_dropout(self, training: bool) -> None:
        """Dropout acts in trainable adapters only, so that a frozen one always gives the same output."""
        for layer in self._layers.values():
            for name, dropout in layer.lora_dropout.items():
                dropout.train(training and name in self._trainable)

    @contextmanager
    def use(self, *names: str) -> Iterator[None]:
        """Applies the sum of these adapters inside the block. With none, the backbone runs bare."""
        if missing := set(names) - set(self.names):
            raise KeyError(f"no adapter named {sorted(missing)}")
        previous = self._active
        self._activate(names)
        try:
            yield
        finally:
            self._activate(previous)

    def _parameter(self, name: str, key: str) -> nn.Parameter:
        path, factor, _ = key.rsplit(".", 2)
        return getattr(self._layers[path], factor)[name].weight

    def _activate(self, names: tuple[str, ...]) -> None:
        self._active = names
        for layer in self._layers.values():
            layer._active_adapter = list(names)
