"""The score of one answer, from 0 to 1."""

from collections.abc import Callable, Sequence

from lavis.common.vqa_tools.vqa_eval import VQAEval

_RULES = VQAEval()


def normalize(answer: str) -> str:
    """The VQA evaluator's whitespace, punctuation and word steps."""
    answer = answer.replace("\n", " ").replace("\t", " ").strip()
    return _RULES.processDigitArticle(_RULES.processPunctuation(answer))


def vqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """Leaves out each reference in turn, scores min(1, matches among the rest / 3), and averages.

    As in LAVIS and VQACL, references get the punctuation step alone, and only when they disagree.
    """
    prediction = normalize(prediction)
    if len(set(references)) > 1:
        references = [_RULES.processPunctuation(reference) for reference in references]
    matches = sum(reference == prediction for reference in references)
    return sum(min(1.0, (matches - (reference == prediction)) / 3) for reference in references) / len(references)


def gqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """1 when the prediction equals the reference, once both are normalised."""
    return float(normalize(prediction) in map(normalize, references))


SCORERS: dict[str, Callable[[str, Sequence[str]], float]] = {"vqa": vqa_accuracy, "gqa": gqa_accuracy}
