"""All scorers by name, and how they are applied to a task's predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from typing_extensions import TypedDict

from lavis_cl.metrics import documents, free_form, official
from lavis_cl.metrics.answers import SCORERS
from lavis_cl.metrics.captions import caption_scores
from lavis_cl.metrics.disjoint import Styles, restore
from lavis_cl.metrics.predictions import Prediction, by_task
from lavis_cl.metrics.stages import Kind, Stage
from lavis_cl.metrics.typography import tidy

CAPTIONS = "captions"  # the only one that needs the whole test set at once
PER_TASK = "of each task"  # stands in for a name, where the tasks have different scorers


def _science(prediction: str, references: Sequence[str], question: str, image: str) -> float:
    if official.is_science_choice(image):
        return SCORERS["text"](prediction, references)
    is_list = "Which states" in question
    return free_form.listed(prediction, references[0]) if is_list else free_form.whole_words(prediction, references)


_OF_ANSWER = {
    **SCORERS,
    **official.OFFICIAL_SCORERS,
    "box": free_form.box,
    "whole_words": free_form.whole_words,
    "relaxed": documents.relaxed,
    "anls": documents.anls,
}
_WITH_QUESTION: dict[str, Callable[[str, Sequence[str], str, str], float]] = {  # and with the image's name
    "choice": free_form.choice,
    "dcl_sci": official.science,
    "dcl_sci_corrected": _science,
}
SCORER_NAMES = (*_OF_ANSWER, *_WITH_QUESTION, CAPTIONS)
OUR_SCORERS = ("vqa_normalized", "gqa", "text", "whole_words", "dcl_sci_corrected", "choice", "box")
# For each official scorer that has a defect, one without it.
CORRECTED = {
    "coin_scienceqa": "choice",
    "coin_textvqa": "vqa_normalized",
    "coin_imagenet": "text",
    "coin_ocrvqa": "text",
    "coin_grounding": "box",
    "dcl_rs_ad": "whole_words",
    "dcl_med": "whole_words",
    "dcl_sci": "dcl_sci_corrected",
    "dcl_fin": "text",
}


class NovelProtocol(TypedDict):
    """VQACL's test of novel compositions: only `first_task` trains on the object `group`."""

    group: int
    first_task: str
    reported_tasks: Sequence[str]


@dataclass(frozen=True)
class Rules:
    """How a run's answers become its figures."""

    scorers: Mapping[str, str]  # by task, in training order
    test_scorers: Mapping[str, str] = field(default_factory=dict)  # of the tests outside the tasks
    styles: Styles | None = None  # of disjoint answers
    novel: NovelProtocol | None = None
    tidied: bool = False  # as in `scored`
    is_joined: bool = False  # by `learn`, so that the first row may hold several tasks

    @property
    def tasks(self) -> list[str]:
        return list(self.scorers)

    @property
    def corrections(self) -> dict[str, str]:
        """For each task whose official scorer has a defect, the one that is used in its place."""
        return {task: CORRECTED[scorer] for task, scorer in self.scorers.items() if scorer in CORRECTED}


def corrected(scorer: str) -> str:
    return CORRECTED.get(scorer, scorer)


def score(scorer: str, answer: str, references: Sequence[str], question: str = "", image: str = "") -> float:
    if scorer in _WITH_QUESTION:
        return _WITH_QUESTION[scorer](answer, references, question, image)
    return _OF_ANSWER[scorer](answer, references)


def scored(
    predictions: Sequence[Prediction],
    scorer_of: Callable[[str], str],
    undo: Styles | None = None,
    with_defects: bool = False,
    tidied: bool = False,
) -> list[Prediction]:
    """In their order, each by the scorer of its task. One with a defect is corrected, unless `with_defects`.

    `tidied` says that the reader has tidied the references. An official scorer, which knows nothing of that, then gets
    both sides tidied.
    """
    scores = {}
    for task, lines in by_task(predictions).items():
        answers = [restore(p.prediction, undo) if undo else p.prediction for p in lines]
        scorer = scorer_of(task) if with_defects else corrected(scorer_of(task))
        references = [p.references for p in lines]
        if tidied and scorer not in OUR_SCORERS:
            answers = [tidy(answer) for answer in answers]
            references = [[tidy(text) for text in texts] for texts in references]
        if scorer == CAPTIONS:
            scores[task] = iter(caption_scores(answers, references))
        else:
            rows = zip(answers, references, lines, strict=True)
            scores[task] = iter([score(scorer, answer, texts, p.question, p.image) for answer, texts, p in rows])
    ordered = [next(scores[p.task]) for p in predictions]
    # An unchanged one stays the same object, so that a reused answer is held once.
    return [p if p.score == new else replace(p, score=new) for p, new in zip(predictions, ordered, strict=True)]


def score_stage(stage: Stage, predictions: Sequence[Prediction], rules: Rules) -> list[Prediction]:
    if stage.is_outside_tasks:
        return scored(predictions, rules.test_scorers.__getitem__, undo=rules.styles, tidied=stage.kind is Kind.GENERAL)
    return scored(predictions, rules.scorers.__getitem__, tidied=rules.tidied)
