"""GaB, generate and balance (Das et al., WACV 2025).

Each task trains a generator, which writes `<question>? <answer>` from an image alone. At a new task, the old
generators write about its images. Their pairs are drawn in the shares of each old task's kinds of question, and are
replayed.

The pairs get an optimiser update of their own. Where a model stops writing at the question mark, the answering adapter
supplies the answer. The paper's `embedder` is `sentence-transformers/all-mpnet-base-v2`.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Annotated, Any

import numpy as np
from torch import nn

from lavis_cl.backbones.base import Backbone, Decoding, Encoded, TokenLogits
from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import POSITIVE, one_of
from lavis_cl.datasets.conversation import text_of
from lavis_cl.datasets.records import Record
from lavis_cl.methods.base import Batch, Loss, TaskData
from lavis_cl.methods.parts.balancing import Embedder, Labeller, classify, cluster
from lavis_cl.methods.parts.fusion import EXAMPLES, count_questions
from lavis_cl.methods.parts.replay import ReplaySettings
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER, Vanilla
from lavis_cl.seeds import draws

PAIR_TOKENS, LABELLER_QUESTIONS, SHARE_QUESTIONS = 40, 20_000, 5000
logger = logging.getLogger(__name__)


@dataclass
class PairDecoding(Decoding):
    num_beams: int = 1
    max_new_tokens: int = 25
    repetition_penalty: Annotated[float, POSITIVE] = 1.2
    """Above 1, a token that has been written becomes less likely to be written again."""

    def options(self) -> dict[str, Any]:
        return super().options() | {"repetition_penalty": self.repetition_penalty}


@dataclass
class GaBSettings(ReplaySettings):
    memory_size: int = 5000
    """How many generated pairs are replayed during a task, divided equally among the old tasks."""
    replay_ratio: Annotated[float, TRAINING] = 0.375  # 30 generated samples to 80 real ones
    balancing: Annotated[str, TRAINING, one_of("clustering", "classifier")] = "clustering"
    """How questions are sorted into kinds, so that generated ones are drawn in the real ones' shares."""
    clusters: Annotated[int, TRAINING, POSITIVE] = 7
    """The number of kinds of question, with balancing by clustering."""
    embedder: Annotated[str | None, TRAINING] = None
    """The hub name or folder of a model that embeds questions. By default, the backbone's word embeddings."""
    max_images: Annotated[int, TRAINING, POSITIVE] = 20_000
    """The most images to write about, divided among the old generators."""
    pair_decoding: Annotated[PairDecoding, TRAINING] = field(default_factory=PairDecoding)
    """How a question and its answer are generated."""
    generator_lr_scale: Annotated[float, TRAINING, POSITIVE] = 1.0
    """The generator's learning rate, as a multiple of run.init_lr."""


@register_method("gab")
class GaB(Vanilla):
    Settings = GaBSettings
    settings: GaBSettings

    def __init__(self, backbone: Backbone, settings: GaBSettings) -> None:
        super().__init__(backbone, settings)
        self.embed = Embedder(backbone, settings.embedder)
        self.mark = "?" if backbone.writes_question_marks else ":"  # ends the question
        self.labellers: list[Labeller] = []
        self.answer_words: list[int] = []  # per task, where a generated answer is cut

    def generator(self, task: int | None = None) -> str:
        """The name of a task's adapter for writing, by default the newest task's."""
        return f"generator_{len(self.tasks) - 1 if task is None else task}"

    def add_task(self, name: str) -> None:
        super().add_task(name)
        self.backbone.adapters.add(self.generator(), frozen_from=self.generator(0))

    def begin_task(self, task: TaskData) -> Sequence[Record]:
        records = super().begin_task(task)
        self.backbone.adapters.train_only(ADAPTER, self.generator())
        self.generated: list[Record] = []
        self._report: dict[str, Any] = {"generated_questions": {}, "examples": []}
        images, past = _one_per_image(records)[: self.settings.max_images], len(self.tasks) - 1
        for old in range(past):
            self.generated += self._generate(old, random.Random(0).sample(images, len(images))[old::past])
        self._record_statistics(records)
        return records

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        return self.adapter_groups({ADAPTER: 1.0, self.generator(): self.settings.generator_lr_scale})

    def updates(self) -> list[Callable[[Batch], Loss]]:
        return [self.loss, self.replay_loss] if self.generated else [self.loss]

    def loss(self, batch: Batch) -> Loss:
        questions = (self.backbone.clean_question(q).replace("?", "").replace(self.mark, "") for q in batch.questions)
        pairs = [f"{q}{self.mark} {a}" for q, a in zip(questions, map(text_of, batch.targets), strict=True)]
        if self.backbone.settings.question_cleaning != "none":
            pairs = [pair.lower() for pair in pairs]
        with self.using(self.generator()):
            written = self.backbone.decode(self._encode_images_alone(batch), pairs)
        start = TokenLogits(*(part[:, :PAIR_TOKENS] for part in (written.logits, written.targets, written.mask)))
        return super().loss(batch) + Loss(generation=start.cross_entropy().mean())

    def replay_loss(self, batch: Batch) -> Loss:
        records, weight = draws(len(batch)).sample(self.generated, self.settings.replay_ratio)
        return Loss(replay=weight * self.answer_loss(ADAPTER, self.task.load([self.task.sample(r) for r in records])))

    def end_task(self, task: TaskData) -> dict[str, Any]:
        return self._report

    def export_state(self) -> dict[str, Any]:
        tensors = {f"labeller/{i}/{key}": t for i, one in enumerate(self.labellers) for key, t in one.tensors.items()}
        return {"answer_words": self.answer_words, **tensors}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.answer_words = state.pop("answer_words")
        self.labellers = [Labeller({}) for _ in self.answer_words]
        for name, tensor in state.items():
            _, index, key = name.split("/")
            self.labellers[int(index)].tensors[key] = tensor

    @classmethod
    def weight_sources(cls, settings: GaBSettings) -> dict[str, str]:
        return {"embedder": settings.embedder} if settings.embedder else {}

    def _encode_images_alone(self, batch: Batch) -> Encoded:
        return self.backbone.encode_prompts(batch.features, [""] * len(batch))

    def _record_statistics(self, records: Sequence[Record]) -> None:
        """Takes the new task's statistics."""
        questions = [r.question for r in random.sample(records, min(len(records), LABELLER_QUESTIONS))]
        embeddings = self.embed(questions)
        if self.settings.balancing == "clustering":
            self.labellers.append(cluster(embeddings, self.settings.clusters))
        else:
            self.labellers.append(classify(embeddings, questions, self.task, self.backbone.device))
        self.labellers[-1].count(embeddings[:SHARE_QUESTIONS])
        # The paper keeps two words, which would cut every answer of a task that has longer ones.
        self.answer_words.append(max(2, int(np.percentile([len(r.target.split()) for r in records], 95))))

    def _write(self, old: int, batch: Batch) -> list[str]:
        with self.using(self.generator(old)):
            return self.backbone.generate_texts(self._encode_images_alone(batch), self.settings.pair_decoding)

    def _answer(self, batch: Batch) -> list[str]:
        return self.answer_with(ADAPTER, batch.features, batch.questions)

    def _generate(self, old: int, images: Sequence[Record]) -> list[Record]:
        name = self.tasks[old]
        texts = self.task.map(partial(self._write, old), images, f"writing {name} questions")
        written = []
        for source, text in zip(images, texts, strict=True):
            question, mark, answer = (part.strip() for part in text.partition(self.mark))
            if question and mark and not {"?", self.mark} & set(answer):
                key, instruction = f"generated-{source.id}", self.instructions.get(name)
                written.append(Record(key, source.image, f"{question}?", (answer,), name, instruction=instruction))
        # Some language models stop at a question mark. The adapter has not trained on the new task yet, and can answer.
        unanswered = [record for record in written if not record.target]
        answers = iter(self.task.map(self._answer, unanswered, f"answering {name} questions") if unanswered else ())
        pairs = []
        for record in written:
            answer = record.target or next(answers)
            words = answer.split()[: self.answer_words[old]]
            if words:
                pairs.append(replace(record, answers=(" ".join(words),)))
        quota = self.settings.memory_size // (len(self.tasks) - 1)
        drawn = self.labellers[old].balanced(pairs, self.embed([r.question for r in pairs]), quota) if pairs else []
        if not drawn:
            logger.warning("The generator of '%s' wrote no usable pair, so that task is not replayed.", name)
        distinct = {record.question: record for record in drawn}
        counts = {"generated": len(texts), "malformed": len(texts) - len(pairs)}
        self._report["generated_questions"][name] = counts | count_questions(pairs, drawn)
        self._report["examples"] += [
            {"source": name, "image": r.image, "question": r.question, "answer": r.target}
            for r in list(distinct.values())[:EXAMPLES]
        ]
        return drawn


def _one_per_image(records: Sequence[Record]) -> list[Record]:
    """In a random order that takes the object groups in turn."""
    groups: dict[int | None, dict[str, Record]] = defaultdict(dict)
    for record in random.sample(records, len(records)):
        groups[record.group][record.image] = record
    return [record for turn in zip_longest(*(group.values() for group in groups.values())) for record in turn if record]
