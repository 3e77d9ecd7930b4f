from hypothesis import given
from hypothesis import strategies as st

from lavis_cl.backbones.base import Generation
from lavis_cl.methods.parts.fusion import Candidate, most_confident, well_formed


def test_empty_unfinished_and_repeated_questions_are_dropped_and_counted():
    written = [
        ("a", "why", True),
        ("a", "Why ?", True),
        ("b", "why?", True),
        ("b", " ?", True),
        ("b", "how how", False),
    ]
    kept, counts = well_formed([w[0] for w in written], [Generation(text, -1.0, ended) for _, text, ended in written])
    assert kept == [Candidate("a", "why?", -1.0), Candidate("b", "why?", -1.0)]
    assert counts == {"generated": 5, "repeated": 1, "empty": 1, "unfinished": 1}


def test_the_top_tenth_is_kept_with_the_percentile_itself():
    candidates = [Candidate("a", "q", -float(n)) for n in range(21)]
    assert [candidate.confidence for candidate in most_confident(candidates, 90)] == [0, -1, -2]
    assert most_confident([], 90) == []


@given(st.lists(st.floats(-20, 0), min_size=1), st.floats(0, 100))
def test_nothing_dropped_is_as_confident_as_anything_kept(confidences, percentile):
    kept = [c.confidence for c in most_confident([Candidate("a", "q", c) for c in confidences], percentile)]
    assert kept and sum(confidence >= min(kept) for confidence in confidences) == len(kept)
