"""One frozen expert per task, behind a router that sees the image and can decline. This method is our own.

Each expert starts from the bare backbone and learns its task alone, so a task can later be corrected, added to or
withdrawn. A sample that is like no task's is left to the bare backbone. No question is generated, and no sample is
kept. The semantic router (`routers/semantic.py`) makes the choice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any

from torch import Tensor

from lavis_cl.backbones.adapters import blend
from lavis_cl.backbones.base import Backbone
from lavis_cl.backbones.features import Features
from lavis_cl.config.roles import ADAPTERS
from lavis_cl.config.settings import one_of
from lavis_cl.datasets.conversation import Question
from lavis_cl.methods.base import TaskData
from lavis_cl.methods.experts import ExpertAdapter
from lavis_cl.methods.parts.task_adapters import TaskAdapters, adapter_of
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.routers.base import RoutedExperts, Router
from lavis_cl.methods.routers.open import OpenRouter
from lavis_cl.methods.routers.semantic import Declining, SemanticRouter


@dataclass
class OpenMoESettings(Declining):
    router: Annotated[str, ADAPTERS, one_of("semantic", "open")] = "semantic"
    """Whether the router goes by a question's meaning (semantic) or by its words (open), which reads only give_away."""


def build_router(backbone: Backbone, settings: OpenMoESettings) -> Router:
    if settings.router == "semantic":
        return SemanticRouter(backbone, settings)
    return OpenRouter(backbone, settings.give_away)


@register_method("open_moe")
class OpenMoE(RoutedExperts, TaskAdapters):
    Settings = OpenMoESettings
    experts_are_final = True
    tasks_are_separate = True
    are_summed = False

    def __init__(self, backbone: Backbone, settings: OpenMoESettings) -> None:
        super().__init__(backbone, settings)
        self.set_router(build_router(backbone, settings))
        self._earlier_statistics: Any = None  # the router's, of the task that is being continued

    def end_task(self, task: TaskData) -> dict[str, Any]:
        if self._earlier_statistics:
            self.router.learn_more(task, self._earlier_statistics)
        else:
            self.router.learn(task)
        self._earlier_statistics = None
        return {}

    def remove_task(self, name: str) -> tuple[list[Tensor], Any]:
        expert, adapters = self.tasks.index(name), self.backbone.adapters
        weights = [weight.detach().clone() for weight in adapters.parameters(adapter_of(expert)).values()]
        for place, following in pairwise(self.task_adapters[expert:]):
            adapters.blend(place, following, keep=0)
        adapters.remove(self.task_adapters[-1])
        self.tasks.remove(name)
        return weights, self.router.forget(expert)

    def continue_task(self, learned: tuple[list[Tensor], Any]) -> None:
        weights, self._earlier_statistics = learned
        blend(self.backbone.adapters.parameters(self.task_adapters[-1]).values(), weights, keep=0)

    def answer_as(self, expert: int, features: Features, questions: Sequence[Question]) -> list[str]:
        return self.answer_with(adapter_of(expert), features, questions)

    @classmethod
    def expert_adapter(cls, expert: int, writes: bool, model: Mapping[str, Any]) -> ExpertAdapter | None:
        is_whole = cls.answer_as is OpenMoE.answer_as
        return None if writes else ExpertAdapter(adapter_of(expert), model["prompt"], model["decoding"], is_whole)

    def export_state(self) -> dict[str, Any]:
        return self.router.export_state()

    def restore_state(self, state: dict[str, Any]) -> None:
        self.router.restore_state(state)
