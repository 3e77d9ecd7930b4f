"""The score of one answer, from 0 to 1."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from lavis.common.vqa_tools.vqa_eval import VQAEval

_RULES = VQAEval()
Scorer = Callable[[str, Sequence[str]], float]


def _trim(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


def normalize(answer: str) -> str:
    """The VQA evaluator's whitespace, punctuation and word steps."""
    return _RULES.processDigitArticle(_RULES.processPunctuation(_trim(answer)))


def _leave_one_out(prediction: str, references: Sequence[str]) -> float:
    """Leaves out each reference in turn, scores min(1, matches among the rest / 3), and averages."""
    matches = sum(reference == prediction for reference in references)
    return sum(min(1.0, (matches - (reference == prediction)) / 3) for reference in references) / len(references)


def vqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """As in LAVIS and VQACL: references get the punctuation step alone, and only when they disagree."""
    if len(set(references)) > 1:
        references = [_RULES.processPunctuation(reference) for reference in references]
    return _leave_one_out(normalize(prediction), references)


def official_vqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """The official evaluator since 2021: both sides are normalised, but only when the references disagree."""
    clean = normalize if len(set(map(_trim, references))) > 1 else _trim
    return _leave_one_out(clean(prediction), [clean(reference) for reference in references])


def _matching(clean: Callable[[str], str]) -> Scorer:
    return lambda prediction, references: float(clean(prediction) in map(clean, references))


def _fold(answer: str) -> str:
    return " ".join(unicodedata.normalize("NFC", answer).lower().split()).removesuffix(".") or answer


def plain_text(answer: str) -> str:
    """Drops only case, spacing and a final full stop, so that `A`, `None`, `-5` and `1 1/2` keep their meaning."""
    return re.sub(r"(?<!\d) | (?!\d)", "", _fold(answer))


def cleaner(scorer: str) -> Callable[[str], str]:
    """Brings an answer into a readable standard form, and merges no answers that `scorer` tells apart by design."""
    return _fold if scorer == "text" else normalize


SCORERS: dict[str, Scorer] = {
    "vqa": vqa_accuracy,
    "vqa_official": official_vqa_accuracy,
    "gqa": _matching(normalize),
    "gqa_official": _matching(str),
    "text": _matching(plain_text),
}


def fewest_references(scorer: str) -> int:
    """With fewer, not even a perfect answer scores 1."""
    return 4 if scorer in ("vqa", "vqa_official") else 1
