"""Fits the length of answers to a user's data, and counts the texts that the model cannot read or write whole.

A task's limit on answers is one and a half times its longest training answer, and at least the model's default. Test
answers play no part in it. A question is read whole if the model has room: 512 tokens on BLIP, 2,048 with T5, and
otherwise about half of the language model's positions.
"""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from lavis_cl.backbones.base import Backbone
from lavis_cl.datasets.benchmark import Benchmark
from lavis_cl.datasets.conversation import text_of
from lavis_cl.datasets.records import Record
from lavis_cl.ranks import gather
from lavis_cl.runners.batches import chunks
from lavis_cl.runners.config import Config
from lavis_cl.storage.stored_run import StoredRun

HEADROOM = 1.5  # times the longest training answer
_TOKENIZED_AT_ONCE = 1024
_SHOWN = 80  # characters of a text, in a warning
_LIMITS = "model.decoding.max_new_tokens, or the data's own max_answer_tokens"

logger = logging.getLogger(__name__)


def with_answer_limits(benchmark: Benchmark, config: Config, backbone: Backbone) -> Benchmark:
    """On a user's data, gives a limit to the tasks that set none, wherever the model's usual one would not do.

    It follows from the task's own training answers, so that no other task changes how this one is answered.
    """
    if not config.fits_answers:
        return benchmark
    limits, usual = benchmark.info.answer_tokens, backbone.settings.decoding.max_new_tokens
    if checkpoint := config.checkpoint:
        trained = {task: checkpoint.answer_tokens(task) for task in benchmark.tasks}
        limits = {task: tokens for task, tokens in trained.items() if tokens != usual} | limits
    elif stored := StoredRun(config.output_dir).read_results():
        limits = stored.benchmark.answer_tokens
    else:
        limits = dict(limits)
        for task in [task for task in benchmark.tasks if task not in limits]:
            tokens = fitted_limit(backbone, benchmark.splits["train"][task].records)
            if config.base and config.run.if_learned == "more":
                tokens = max(tokens, config.base.answer_tokens(task))
            if tokens > usual:
                logger.info("Answers in '%s' may have up to %d tokens, to suit its longest in training.", task, tokens)
                limits[task] = tokens
    return replace(benchmark, info=benchmark.info.model_copy(update={"answer_tokens": limits}))


def fitted_limit(backbone: Backbone, training: Iterable[Record]) -> int:
    """The tokens of the longest answer, its end included, with headroom where the model has positions for it."""
    answers = {answer for record in training for answer in (*record.answers, *_later_answers(record))}
    masks = (backbone.target_tokens(part)[1] for part in chunks(sorted(answers), _TOKENIZED_AT_ONCE))
    tokens = math.ceil(HEADROOM * max((int(mask.sum(1).max()) for mask in masks), default=0))
    return min(tokens, backbone.text_positions - 1) if backbone.text_positions else tokens


def _later_answers(record: Record) -> list[str]:
    return [turn.answer for turn in record.follow_ups if turn.learned]


def limit_for(name: str, tasks: Sequence[str], limits: Mapping[str, int], usual: int) -> int:
    """A task's limit. The questions of a compositional or general test belong to no task, and get the longest."""
    return limits.get(name, usual) if name in tasks else max([usual, *limits.values()])


@dataclass(frozen=True)
class TrainingCuts:
    unwritable: int  # distinct answers
    count: int  # of the questions and answers that are cut
    texts: set[str]  # the same, as `Backbone.noting_cuts` would note them


def check_training_texts(backbone: Backbone, records: Sequence[Record], limit: int | None = None) -> TrainingCuts:
    """`limit` is the most tokens in an answer, where the task has its own."""
    answers = {answer for record in records for answer in (record.target, *_later_answers(record))}
    if unwritable := backbone.unwritable(answers, limit):
        logger.warning(
            "This backbone cannot write %d of the task's answers, such as %r: they are outside its vocabulary or "
            "longer than %s.",
            *(len(unwritable), _start_of(unwritable[0]), _LIMITS),
        )
    questions = [record.full_question for record in records if backbone.cuts_question(record.full_question)]
    targets = [record.full_target for record in records if backbone.count_cut_answers([record.full_target])]
    if count := len(questions) + len(targets):
        logger.warning("%d of the task's texts are longer than %s, and are cut.", count, backbone.describe_limits())
    with backbone.noting_cuts() as cuts:  # a backbone may add to a target before it tokenises it
        for part in chunks(targets, _TOKENIZED_AT_ONCE):
            backbone.target_tokens(part)
    forms = {text_of(form) for q in questions for form in (backbone.prompt(q), backbone.clean_question(q))}
    return TrainingCuts(len(unwritable), count, forms | cuts.shortened)


def count_other_cuts(backbone: Backbone, shortened: set[str], known: TrainingCuts) -> int:
    """Of the texts that any rank `shortened`, those that are not the task's own: a method's prompts, for example."""
    others = set().union(*gather(shortened - known.texts))
    if others:
        logger.warning(
            "%d further texts, which the method made or replayed or validation asked, were longer than %s, and were "
            "cut. One is %r.",
            *(len(others), backbone.describe_limits(), _start_of(min(others))),
        )
    return len(others)


def count_cut_questions(backbone: Backbone, scored: Iterable[Record]) -> int:
    if count := sum(backbone.cuts_question(record.full_question) for record in scored):
        logger.warning("%d scored questions are longer than %s, and are cut.", count, backbone.describe_limits())
    return count


def count_unanswerable(backbone: Backbone, scored: Iterable[tuple[Sequence[Record], int]]) -> int:
    """The questions none of whose references the model could write. Each set of records comes with its limit."""
    found: list[Record] = []
    for records, limit in scored:
        unwritable = set(backbone.unwritable({answer for record in records for answer in record.answers}, limit))
        found += [record for record in records if record.answers and unwritable.issuperset(record.answers)]
    if found:
        logger.warning(
            "%d scored questions have no answer that this backbone can write, such as %r: their answers are outside "
            "its vocabulary or longer than %s.",
            *(len(found), _start_of(found[0].target), _LIMITS),
        )
    return len(found)


def _start_of(text: str) -> str:
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


def warn_of_cut_off(count: int) -> None:
    if count:
        logger.warning("%d answers were cut off at %s, and are scored as they stand.", count, _LIMITS)
