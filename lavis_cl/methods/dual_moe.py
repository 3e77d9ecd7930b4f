"""Dual-purpose experts, from "Learning to Compose: Continual Visual QA through a Dual-Purpose Mixture-of-Experts
Framework".

Each task gets an adapter that answers (VQA) and one that writes questions (VQG). Suppose that the model has learned
colours, and must now learn to count:

1. The counting expert starts as a copy of the previous expert.
2. Every earlier expert writes questions about the new task's images, here about their colours.
3. The router learns to send each of those to the expert that wrote it, and the real questions to the new expert.
4. Each earlier expert answers the questions that it wrote most confidently, and they join the training data. This is
   fusion. Confidence is the mean log-probability of a question's tokens.
5. The two new adapters train, and are then frozen. The one that writes learns from real questions only.

The LSTM router remembers an old task only through its generated questions, which `training[].generated_questions` in
`results.json` counts. `dual_moe_plus` is this method with `router=ridge`, which needs none. docs/departures.md lists
what the paper leaves open.
"""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, cycle, islice
from typing import Annotated, Any

from torch import nn

from lavis_cl.backbones.base import AdapterBatch, Backbone, Decoding, Generation
from lavis_cl.backbones.features import Features
from lavis_cl.config.roles import ADAPTERS, SCORING, TRAINING
from lavis_cl.config.settings import BELOW_ONE, NOT_NEGATIVE, POSITIVE, one_of, require
from lavis_cl.datasets.conversation import Question
from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Batch, Kept, Loss, Method, TaskData, text_bytes
from lavis_cl.methods.experts import ExpertAdapter
from lavis_cl.methods.parts.fusion import Candidate, count_questions, examples, most_confident, well_formed
from lavis_cl.methods.registry import register_method, register_preset
from lavis_cl.methods.routers.base import RoutedExperts, Router
from lavis_cl.methods.routers.lstm import LstmRouter
from lavis_cl.methods.routers.open import OpenRouter
from lavis_cl.methods.routers.ridge import RidgeRouter
from lavis_cl.methods.routers.semantic import Declining, SemanticRouter
from lavis_cl.seeds import draws

VQG_PROMPT = "Generate a {task} question for the image where the possible answers are {answers}"


@dataclass
class QuestionDecoding(Decoding):
    max_new_tokens: int = 32


@dataclass
class DualMoESettings:
    fusion: Annotated[bool, TRAINING] = True
    """Whether the earlier experts' most confident questions join the new expert's training data."""
    fusion_percentile: Annotated[float, TRAINING] = 90.0
    """Generated questions at or above this percentile of confidence are fused."""
    fusion_max_images: Annotated[int | None, TRAINING, POSITIVE] = None
    """Questions are written for this many randomly chosen images. By default, for all."""
    questions_per_expert: Annotated[int | None, TRAINING, POSITIVE] = None
    """How many questions each earlier expert writes. By default, one for each training record."""
    question_decoding: Annotated[QuestionDecoding, TRAINING] = field(default_factory=QuestionDecoding)
    """How questions are generated. On small tasks, sample them, or beam search writes the same few again and again."""
    question_lr_scale: Annotated[float, TRAINING, POSITIVE] = 1.0
    """The learning rate of the adapter that writes questions, as a multiple of run.init_lr."""
    answer_table_size: Annotated[int, TRAINING, POSITIVE] = 100
    """How many of its task's most frequent answers an expert keeps, to write questions for them later."""
    router: Annotated[str, ADAPTERS, one_of("lstm", "ridge", "semantic", "open")] = "lstm"
    """Which router chooses the expert. The paper's is lstm."""
    give_away: Annotated[float | None, SCORING, BELOW_ONE] = 0.01
    """The share of a task's own samples that the open router may decline, or of its new wordings that the semantic
    one may. With null, nothing is declined."""
    ridge_penalty: Annotated[float, TRAINING] = 0.01
    """The weight of the ridge router's penalty on the squared norm of its weights."""
    ridge_temperature: Annotated[float, TRAINING, POSITIVE] = 0.1
    """Calibrates the ridge router's probabilities, and never changes its choice."""
    router_width: Annotated[int, TRAINING, POSITIVE] = 128
    """The size of the LSTM router and of its word embeddings."""
    router_steps: Annotated[int, TRAINING, POSITIVE] = 500
    """The LSTM router's number of Adam steps for each task."""
    router_lr: Annotated[float, TRAINING, POSITIVE] = 0.003
    """The LSTM router's learning rate."""
    router_splice: Annotated[int, TRAINING, NOT_NEGATIVE] = 0
    """The most words of a real question that are inserted into each question that the LSTM trains on. Generated
    questions are plainer than real ones, so without this a wordy question tends to go to the newest expert."""

    def __post_init__(self) -> None:
        require(0 <= self.fusion_percentile <= 100, "fusion_percentile must be from 0 to 100")
        require(self.ridge_penalty >= 1e-6, "ridge_penalty must be at least 1e-6, or rounding can leave no solution")


def build_router(backbone: Backbone, settings: DualMoESettings) -> Router:
    clean = backbone.clean_question
    if settings.router == "lstm":
        return LstmRouter(
            settings.router_width, settings.router_steps, settings.router_lr, settings.router_splice, clean
        )
    if settings.router == "ridge":
        return RidgeRouter(settings.ridge_penalty, settings.ridge_temperature, clean)
    if settings.router == "semantic":
        return SemanticRouter(backbone, Declining(settings.give_away))
    return OpenRouter(backbone, settings.give_away)


def vqa(expert: int) -> str:
    return f"vqa_{expert}"


def vqg(expert: int) -> str:
    return f"vqg_{expert}"


@register_method("dual_moe")
class DualMoE(RoutedExperts, Method):
    Settings = DualMoESettings
    settings: DualMoESettings
    experts_are_final = True

    def __init__(self, backbone: Backbone, settings: DualMoESettings) -> None:
        super().__init__(backbone, settings)
        self.set_router(build_router(backbone, settings))
        self.answer_tables: list[dict[str, int]] = []  # per expert
        self._report: dict[str, Any] = {}

    @property
    def newest(self) -> int:
        return len(self.tasks) - 1

    def add_task(self, name: str) -> None:
        super().add_task(name)
        for adapter in (vqa, vqg):
            self.backbone.adapters.add(adapter(self.newest), copy_of=adapter(self.newest - 1) if self.newest else None)
        self.router.add_expert()

    def begin_task(self, task: TaskData) -> Sequence[Record]:
        """Knowledge fusion, and the router's training."""
        written = self._write_questions(task)
        fused: list[Record] = []
        reports, shown = {}, []
        for expert, (candidates, counts) in enumerate(written):
            kept = self._answer_most_confident(task, expert, candidates) if self.settings.fusion else []
            fused += kept
            reports[self.tasks[expert]] = counts | count_questions(candidates, kept)
            shown += examples(self.tasks[expert], candidates, kept)
        self._report = {"generated_questions": reports, "examples": shown}
        self.router.rehearse(task, [[candidate.question for candidate in candidates] for candidates, _ in written])
        self.backbone.adapters.train_only(vqa(self.newest), vqg(self.newest))
        return [*task.records, *fused]

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        return self.adapter_groups({vqa(self.newest): 1.0, vqg(self.newest): self.settings.question_lr_scale})

    def loss(self, batch: Batch) -> Loss:
        prompts = [self.backbone.prompt(question) for question in batch.questions]
        batches = [AdapterBatch(vqa(self.newest), batch.features, prompts, batch.targets)]
        real = batch[[row for row, record in enumerate(batch.records) if not record.generated]]
        if real:
            vqg_prompts = self._writing_prompts(self.newest, [record.ranked_answers()[:3] for record in real.records])
            targets = [self.backbone.clean_question(question) for question in real.questions]
            if not self.backbone.writes_question_marks:
                targets = [target.replace("?", "") for target in targets]
            batches.append(AdapterBatch(vqg(self.newest), real.features, vqg_prompts, targets))
        answers, *questions = self.backbone.decode_each(batches)
        loss = Loss(answer=batch.cross_entropy(answers).mean())
        if real:
            # Fused samples count as 0. A mean over the real ones would vary with how ranks share out a step.
            loss += Loss(question=questions[0].cross_entropy().sum() / len(batch))
        return loss

    def end_task(self, task: TaskData) -> dict[str, Any]:
        self.backbone.adapters.train_only()
        answers = Counter(record.target for record in task.records)
        self.answer_tables.append(dict(answers.most_common(self.settings.answer_table_size)))
        self.router.learn(task)
        return self._report

    def answer_as(self, expert: int, features: Features, questions: Sequence[Question]) -> list[str]:
        return self.answer_with(vqa(expert), features, questions)

    def write_as(self, expert: int, features: Features) -> list[Generation]:
        """Each question is for an answer drawn from the expert's table."""
        answers, sums = list(self.answer_tables[expert]), list(accumulate(self.answer_tables[expert].values()))
        drawn = [rng.choices(answers, cum_weights=sums) for rng in draws(len(features)).generators()]
        with self.backbone.adapters.use(vqg(expert)):
            encoded = self.backbone.encode_prompts(features, self._writing_prompts(expert, drawn))
            return self.backbone.generate(encoded, self.settings.question_decoding)

    @classmethod
    def expert_adapter(cls, expert: int, writes: bool, model: Mapping[str, Any]) -> ExpertAdapter:
        if writes:
            decoding = model["method"]["question_decoding"]
            return ExpertAdapter(vqg(expert), VQG_PROMPT, decoding, is_whole=cls.write_as is DualMoE.write_as)
        return ExpertAdapter(vqa(expert), model["prompt"], model["decoding"], cls.answer_as is DualMoE.answer_as)

    def export_state(self) -> dict[str, Any]:
        return {"answer_tables": self.answer_tables} | self.router.export_state()

    def restore_state(self, state: dict[str, Any]) -> None:
        self.answer_tables = state["answer_tables"]
        self.router.restore_state(state)

    def kept(self) -> Kept:
        return Kept(answers=text_bytes(answer for table in self.answer_tables for answer in table))

    def _writing_prompts(self, expert: int, answers: Sequence[Sequence[str]]) -> list[str]:
        return [VQG_PROMPT.format(task=self.tasks[expert], answers=", ".join(options)) for options in answers]

    def _write_questions(self, task: TaskData) -> list[tuple[list[Candidate], dict[str, int]]]:
        """Each earlier expert writes one question per training record."""
        if not self.newest or not (self.settings.fusion or self.router.needs_generated_questions):
            return []
        images = list(dict.fromkeys(record.image for record in task.records))
        chosen = set(random.sample(images, min(len(images), self.settings.fusion_max_images or len(images))))
        records = [record for record in task.records if record.image in chosen]
        if self.settings.questions_per_expert:
            records = list(islice(cycle(random.sample(records, len(records))), self.settings.questions_per_expert))

        def write(batch: Batch) -> list[tuple[Generation, ...]]:
            return list(zip(*(self.write_as(expert, batch.features) for expert in range(self.newest)), strict=True))

        by_record = task.map(write, records, "writing questions")
        return [well_formed([r.image for r in records], written) for written in zip(*by_record, strict=True)]

    def _answer_most_confident(self, task: TaskData, expert: int, candidates: Sequence[Candidate]) -> list[Record]:
        name = self.tasks[expert]
        instruction = self.instructions.get(name)
        records = [
            Record(
                f"generated-{expert}-{n}", one.image, one.question, (), name, generated=True, instruction=instruction
            )
            for n, one in enumerate(most_confident(candidates, self.settings.fusion_percentile))
        ]

        def answer(batch: Batch) -> list[str]:
            return self.answer_as(expert, batch.features, batch.questions)

        texts = task.map(answer, records, f"answering {name} questions")
        return [replace(record, answers=(text,)) for record, text in zip(records, texts, strict=True) if text]


# With what won on validation data among our additions.
register_preset("dual_moe_plus", of="dual_moe", router="ridge")
