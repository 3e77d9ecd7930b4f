"""Sifts the questions that an expert generated: first for form, then for confidence."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lavis_cl.backbones.base import Generation
from lavis_cl.datasets.records import Record
from lavis_cl.methods.router import words

EXAMPLES = 8


@dataclass(frozen=True)
class Candidate:
    image: str
    question: str
    confidence: float


def well_formed(images: Sequence[str], generations: Sequence[Generation]) -> tuple[list[Candidate], dict[str, int]]:
    """Drops what is empty, never ended, or repeats an (image, question). Also returns the count of each."""
    counts = Counter(generated=len(generations), empty=0, unfinished=0, repeated=0)
    candidates: dict[tuple[str, ...], Candidate] = {}
    for image, generation in zip(images, generations, strict=True):
        key = (image, *words(generation.text))
        if not generation.ended:
            counts["unfinished"] += 1
        elif len(key) == 1:
            counts["empty"] += 1
        elif key in candidates:
            counts["repeated"] += 1
        else:
            candidates[key] = Candidate(image, generation.text.rstrip("? ") + "?", generation.log_prob)
    return list(candidates.values()), dict(counts)


def most_confident(candidates: Sequence[Candidate], percentile: float) -> list[Candidate]:
    """Those whose confidence is at or above the percentile."""
    if not candidates:
        return []
    threshold = np.percentile([candidate.confidence for candidate in candidates], percentile)
    return [candidate for candidate in candidates if candidate.confidence >= threshold]


def describe(candidates: Sequence[Candidate], kept: Sequence[Record]) -> dict[str, Any]:
    """Counts and examples, which show when a generator has collapsed to a few phrasings or writes garbage."""
    distinct = list(dict.fromkeys(candidate.question for candidate in candidates))
    return {
        "well_formed": len(candidates),
        "distinct": len(distinct),
        "kept": len(kept),
        "kept_distinct": len({record.question for record in kept}),
        "examples": distinct[:EXAMPLES],
        "kept_examples": [{"image": r.image, "question": r.question, "answer": r.target} for r in kept[:EXAMPLES]],
    }
