"""The method seam. For each task the runner calls, in this order:

    add_task, begin_task, (loss, after_step) for every step, end_task, and then answer for the test questions.

A method never calls `backward`, touches a file or asks for its rank. Outside `loss` and `after_step`, all ranks see
the same data and the same random state, so they stay equal without the method's help.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

from torch import Tensor, nn

from lavis_cl.backbones.base import Backbone
from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError, unknown
from lavis_cl.settings import parse_settings

T = TypeVar("T")
M = TypeVar("M", bound=type["Method"])


@dataclass
class Batch:
    features: Tensor  # (batch, patches, width), from `Backbone.encode_images`
    records: list[Record]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: list[int]) -> "Batch":
        return Batch(self.features[rows], [self.records[row] for row in rows])

    @property
    def questions(self) -> list[str]:
        return [record.question for record in self.records]


@dataclass(frozen=True)
class Answer:
    text: str
    expert: int | None = None  # the index of the task whose expert answered, for methods that route


class TaskData(Protocol):
    """The current task's training data, and the work that the runner does on a method's behalf."""

    name: str
    records: Sequence[Record]

    def map(self, function: Callable[[Batch], list[T]], records: Sequence[Record], description: str) -> list[T]:
        """One result per record, computed without gradients and shared out over the ranks. Every rank gets them all."""

    def fit(self, module: nn.Module, losses: Iterable[Tensor], learning_rate: float) -> None:
        """Takes one Adam step on `module` for each loss drawn, and leaves it frozen and equal on all ranks."""


@dataclass
class NoSettings:
    pass


class Method(nn.Module, ABC):
    """Its own parameters and buffers, its adapters and `export_state` together make up a checkpoint."""

    Settings: ClassVar[type] = NoSettings
    has_experts: ClassVar[bool] = False  # one per task, which `answer_as` can ask directly
    backbone: Backbone

    def __init__(self, backbone: Backbone, settings: Any) -> None:
        super().__init__()
        self.__dict__["backbone"] = backbone  # not a submodule: its weights are no part of the method's state
        self.settings = settings
        self.tasks: list[str] = []

    def add_task(self, name: str) -> None:
        """Creates the adapters and layers that a task needs. Also called, without data, to rebuild a checkpoint."""
        self.tasks.append(name)

    @abstractmethod
    def begin_task(self, task: TaskData) -> Sequence[Record]:
        """Chooses what trains, and returns the records to train on. They must be about the task's own images."""

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        """What the optimiser updates during this task, each group with its multiple of the learning rate."""
        return [([p for p in (*self.backbone.parameters(), *self.parameters()) if p.requires_grad], 1.0)]

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """A scalar: the mean over the batch."""

    def after_step(self) -> None:
        """Follows each update of the parameters."""

    def end_task(self, task: TaskData) -> dict[str, Any]:
        """Returns what the results should say about this task, as JSON values.

        The report shows the entries of a list `examples`, each with `source`, `image`, `question` and `answer`.
        """
        return {}

    @abstractmethod
    def answer(self, features: Tensor, questions: Sequence[str]) -> list[Answer]:
        """Gets no task label. An answer must not depend on the rest of the batch."""

    def answer_as(self, expert: int, features: Tensor, questions: Sequence[str]) -> list[str]:
        raise NotImplementedError

    def export_state(self) -> dict[str, Any]:
        """The state that is not a tensor, as JSON values."""
        return {}

    def restore_state(self, state: dict[str, Any]) -> None:
        """The inverse of `export_state`."""

    def answer_loss(self, adapter: str, batch: Batch) -> Tensor:
        """Cross-entropy of the answers under `adapter`, averaged over each sample's tokens, then over samples."""
        with self.backbone.adapters.use(adapter):
            fused = self.backbone.fuse_questions(batch.features, batch.questions)
            return self.backbone.decode(fused, [record.target for record in batch.records]).cross_entropy().mean()

    def answer_with(self, adapter: str | None, features: Tensor, questions: Sequence[str]) -> list[str]:
        """The answers of one adapter, or with `None` of the bare backbone."""
        with self.backbone.adapters.use(*([adapter] if adapter else [])):
            fused = self.backbone.fuse_questions(features, questions)
            return [generation.text for generation in self.backbone.generate(fused, self.backbone.settings.decoding)]


_METHODS: dict[str, type[Method]] = {}


def register_method(name: str) -> Callable[[M], M]:
    """Makes a method available as `model.method.name`."""

    def register(method: M) -> M:
        if name in _METHODS:
            raise KeyError(f"a method named {name!r} is registered already")
        _METHODS[name] = method
        return method

    return register


def parse_method(section: dict[str, Any]) -> tuple[type[Method], Any]:
    """The class and the checked settings that `model.method` names."""
    settings = dict(section)
    name = settings.pop("name")
    if str(name) not in _METHODS:
        raise unknown("method", name, _METHODS)
    if settings and _METHODS[name].Settings is NoSettings:
        raise UserError(f"unknown key 'model.method.{next(iter(settings))}'; {name} has no settings")
    return _METHODS[name], parse_settings(_METHODS[name].Settings, settings, "model.method")
