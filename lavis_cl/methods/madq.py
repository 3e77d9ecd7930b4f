"""MaDQ and MaDQ* (Gao et al., CVPR 2026). Of old tasks they keep questions only, and ask them of the new images.

Here v is an image, q its question, a the answer and q' an old question. The teacher is the moving average:

    MaDQ*:  L = CE(v, q, a) + APD        APD = KL(teacher || working) on the teacher's answer to (v, q')
    MaDQ:   L = that + IQM + MCD         IQM = CE of a head that tells (v, q), label 1, from (v, q'), label 0
                                         MCD = KL(teacher's head || working head) on both kinds of pair

The paper uses MaDQ* for frozen language models, such as BLIP-2's. On BLIP, use a `blip_published.yaml` project file,
which adapts the same layers as the paper.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lavis_cl.backbones.adapters import blend
from lavis_cl.backbones.base import Backbone, Encoded
from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import NOT_NEGATIVE, POSITIVE
from lavis_cl.datasets.conversation import QuestionInContext
from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Batch, Kept, Loss, TaskData, text_bytes
from lavis_cl.methods.parts.losses import SELF_LABELLING, distillation, kl_divergence
from lavis_cl.methods.parts.momentum import AVERAGE, Averaged, MomentumSettings
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER

FROZEN = "frozen"


@dataclass
class MaDQStarSettings(MomentumSettings):
    questions_per_task: Annotated[int, TRAINING, POSITIVE] = 400
    """How many questions are kept from each task."""
    frozen_teacher: Annotated[bool, TRAINING] = False
    """Whether the teacher is the moving average as it stood when the task began."""
    apd_weight: Annotated[float, TRAINING, NOT_NEGATIVE] = 1.0
    """The weight of the loss that distils the answers to old questions."""


@dataclass
class MaDQSettings(MaDQStarSettings):
    iqm_weight: Annotated[float, TRAINING, NOT_NEGATIVE] = 1.0
    """The weight of the loss that tells an image's own question from an old one."""
    mcd_weight: Annotated[float, TRAINING, NOT_NEGATIVE] = 1.0
    """The weight of the loss that distils the matching head."""


@register_method("madq_star")
class MaDQStar(Averaged):
    Settings = MaDQStarSettings
    settings: MaDQStarSettings

    def __init__(self, backbone: Backbone, settings: MaDQStarSettings) -> None:
        super().__init__(backbone, settings)
        self.teacher = FROZEN if settings.frozen_teacher else AVERAGE
        self.copies = (AVERAGE, FROZEN) if settings.frozen_teacher else (AVERAGE,)
        self.questions: list[QuestionInContext] = []

    def begin_task(self, task: TaskData) -> Sequence[Record]:
        if self.settings.frozen_teacher:
            self.blend(FROZEN, AVERAGE, keep=0)
        return super().begin_task(task)

    def loss(self, batch: Batch) -> Loss:
        if self.is_first_task:
            return super().loss(batch)
        old = batch.choose(self.questions)
        with torch.no_grad(), self.using(self.teacher):
            teacher_on_old = self.backbone.encode_questions(batch.features, old)
            teacher = self.backbone.generate_logits(teacher_on_old, SELF_LABELLING)
        with self.using(ADAPTER):
            pairs = [self.backbone.encode_questions(batch.features, questions) for questions in (batch.questions, old)]
            answer = batch.cross_entropy(self.backbone.decode(pairs[0], batch.targets)).mean()
            apd = distillation(teacher, self.backbone.decode_tokens(pairs[1], teacher.targets, teacher.mask))
        loss = Loss(answer=answer, apd=self.settings.apd_weight * apd)
        return loss + self.matching_loss(batch, pairs, teacher_on_old)

    def matching_loss(self, batch: Batch, pairs: list[Encoded], teacher_on_old: Encoded) -> Loss:
        return Loss()

    def end_task(self, task: TaskData) -> dict[str, Any]:
        chosen = random.sample(task.records, min(len(task.records), self.settings.questions_per_task))
        self.questions += [QuestionInContext(r.question, r.system, instruction=r.instruction) for r in chosen]
        return {}

    def export_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"questions": [question.text for question in self.questions]}
        if any(question.system for question in self.questions):
            state["system_prompts"] = [question.system for question in self.questions]
        if any(question.instruction is not None for question in self.questions):
            state["instructions"] = [question.instruction for question in self.questions]
        return state

    def restore_state(self, state: dict[str, Any]) -> None:
        texts = state["questions"]
        systems, own = state.get("system_prompts", [""] * len(texts)), state.get("instructions", [None] * len(texts))
        self.questions = [
            QuestionInContext(text, system, instruction=instruction)
            for text, system, instruction in zip(texts, systems, own, strict=True)
        ]

    def kept(self) -> Kept:
        return Kept(questions=text_bytes(question.system + question.text for question in self.questions))


@register_method("madq")
class MaDQ(MaDQStar):
    Settings = MaDQSettings
    settings: MaDQSettings

    def __init__(self, backbone: Backbone, settings: MaDQSettings) -> None:
        super().__init__(backbone, settings)
        backbone.require_adapted_states()
        self.heads = nn.ModuleDict({name: nn.Linear(backbone.width, 2) for name in (ADAPTER, *self.copies)})
        self.heads.requires_grad_(False)
        self.trained_heads: set[str] = set()  # an untrained head is never copied, averaged with or distilled from

    def blend(self, target: str, source: str, keep: float) -> None:
        super().blend(target, source, keep)
        if source in self.trained_heads:
            keep = keep if target in self.trained_heads else 0
            blend(self.heads[target].parameters(), self.heads[source].parameters(), keep)
            self.trained_heads.add(target)

    def begin_task(self, task: TaskData) -> Sequence[Record]:
        if not self.is_first_task:
            self.heads[ADAPTER].requires_grad_(True)
            self.trained_heads.add(ADAPTER)
        return super().begin_task(task)

    def matching_loss(self, batch: Batch, pairs: list[Encoded], teacher_on_old: Encoded) -> Loss:
        logits = self._match(ADAPTER, pairs)
        labels = torch.tensor([1, 0], device=logits.device).repeat_interleave(len(batch))
        loss = Loss(iqm=self.settings.iqm_weight * F.cross_entropy(logits, labels))
        if self.teacher not in self.trained_heads:
            return loss
        with torch.no_grad(), self.using(self.teacher):
            teacher_on_true = self.backbone.encode_questions(batch.features, batch.questions)
            teacher = self._match(self.teacher, [teacher_on_true, teacher_on_old])
        return loss + Loss(mcd=self.settings.mcd_weight * kl_divergence(teacher, logits).mean())

    def _match(self, head: str, pairs: list[Encoded]) -> Tensor:
        """Each head has the name of its adapter."""
        with self.using(head):
            return self.heads[head](torch.cat([self.backbone.summarize(encoded).whole for encoded in pairs])).float()

    def export_state(self) -> dict[str, Any]:
        return super().export_state() | {"trained_heads": sorted(self.trained_heads)}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.trained_heads = set(state["trained_heads"])
