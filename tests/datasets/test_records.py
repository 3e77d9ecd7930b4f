from collections import Counter

import pytest

from lavis_cl.datasets.records import Record

RECORD = Record("1", "a.png", "Why?", ("sun",) + ("rain",) * 7 + ("wind",) * 2, "causal")


def test_the_target_is_the_most_frequent_answer():
    assert (RECORD.target, RECORD.weight) == ("rain", 1)


def test_a_drawn_target_follows_the_vqa_scores_and_is_weighted_by_its_own():
    drawn = Counter((r.target, r.weight) for r in (RECORD.with_drawn_target() for _ in range(19_000)))
    assert dict(drawn) == pytest.approx({("rain", 1): 10_000, ("wind", 0.6): 6000, ("sun", 0.3): 3000}, rel=0.06)
