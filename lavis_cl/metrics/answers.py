"""The score of one answer, from 0 to 1.

*Soft accuracy* gives partial credit: if 1, 2, 3 or 4 of ten references match the answer, it scores 0.3, 0.6, 0.9 or 1.
It needs at least four references.

*Normalising* turns `The two dogs.` into `2 dogs`. `vqa`, `vqa_official` and `coin_textvqa` also make `-5` and `5` the
same, while ours keep such signs. References are stored as they were given, apart from tidied spacing, apostrophes and
dashes and any disjoint style. Only a scorer normalises them.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache

from lavis_cl.metrics.normalization import ARTICLES, with_plain_words, without_punctuation
from lavis_cl.metrics.typography import has_sign, keeping_signs, with_plain_marks

Scorer = Callable[[str, Sequence[str]], float]


def _trim(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=2**16)  # votes repeat
def normalize(answer: str) -> str:
    """The VQA evaluator's whitespace, punctuation and word steps."""
    return with_plain_words(without_punctuation(_trim(answer)))


def leave_one_out(matches: Sequence[bool]) -> float:
    """Leaves out each reference in turn, scores min(1, matches among the rest / 3), and averages."""
    total = sum(matches)
    return sum(min(1.0, (total - match) / 3) for match in matches) / len(matches)


def vqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """As in LAVIS and VQACL: references get the punctuation step alone, and only when they disagree.

    One exception: a reference such as `...`, of which that step leaves nothing, is matched only by itself.
    """
    clean = without_punctuation if len(set(references)) > 1 else str
    answer = normalize(prediction)
    return leave_one_out(
        [clean(r) == answer and bool(answer or not r or _fold(r) == _fold(prediction)) for r in references]
    )


def official_vqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """The official evaluator since 2021: both sides are normalised, but only when the references disagree."""
    clean = normalize if len(set(map(_trim, references))) > 1 else _trim
    return leave_one_out([clean(reference) == clean(prediction) for reference in references])


def normalized_vqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """For votes that nobody has tidied: both sides are always normalised."""
    return leave_one_out([_same_when_normalized(prediction, reference) for reference in references])


def _same_when_normalized(prediction: str, reference: str) -> bool:
    """An article that ends a reference is part of the answer, as in `vitamin A` and the disjoint `it's a`."""
    prediction, reference = with_plain_marks(prediction), with_plain_marks(reference)
    if (has_sign(prediction) or has_sign(reference)) and same_text(prediction, reference):
        return True  # some tokenizers write `2. 5` and `covid - 19`
    if not reference.strip() or normalize_or_keep(prediction) != normalize_or_keep(reference):
        return False
    return _final_article(reference) in ("", _final_article(prediction))


def _final_article(answer: str) -> str:
    words = re.findall(r"[\w']+", answer.lower())
    return words[-1] if words and words[-1] in ARTICLES else ""


def same_text(prediction: str, reference: str) -> bool:
    return bool(plain_text(reference)) and plain_text(prediction) == plain_text(reference)


def _any_reference(same: Callable[[str, str], bool]) -> Scorer:
    return lambda prediction, references: float(any(same(prediction, reference) for reference in references))


def _fold(answer: str) -> str:
    return " ".join(unicodedata.normalize("NFC", answer).lower().split()).removesuffix(".") or answer


def plain_text(answer: str) -> str:
    """Drops only case, spacing and a final full stop, so that `A`, `None`, `-5` and `1 1/2` keep their meaning."""
    return re.sub(r"(?<!\d) | (?!\d)", "", _fold(with_plain_marks(answer)))


@lru_cache(maxsize=2**16)
def normalize_or_keep(answer: str) -> str:
    """`normalize`, but it keeps the sign of `-5`, and answers such as `A` and `+`, of which nothing would be left."""
    return keeping_signs(normalize, answer) or _final_article(answer) or _fold(answer).strip()


def cleaner(scorer: str) -> Callable[[str], str]:
    """Brings an answer into a readable standard form, and merges no answers that `scorer` tells apart by design."""
    if scorer == "vqa":
        return normalize  # it drops the model's articles, so a reference that kept one could never be met
    return _fold if scorer == "text" else normalize_or_keep


SCORERS: dict[str, Scorer] = {
    "vqa": vqa_accuracy,
    "vqa_official": official_vqa_accuracy,
    "vqa_normalized": normalized_vqa_accuracy,
    "gqa": _any_reference(_same_when_normalized),
    "gqa_official": _any_reference(str.__eq__),
    "text": _any_reference(same_text),
}


def fewest_references(scorer: str) -> int:
    """With fewer, not even a perfect answer scores 1."""
    return 4 if scorer in ("vqa", "vqa_official", "vqa_normalized", "coin_textvqa") else 1
