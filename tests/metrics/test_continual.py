import pytest
from hypothesis import given
from hypothesis import strategies as st

from lavis_cl.metrics.continual import summarize

matrices = st.integers(2, 6).flatmap(
    lambda tasks: st.tuples(*(st.lists(st.floats(0, 100), min_size=n, max_size=n) for n in range(1, tasks + 1)))
)


def test_worked_example():
    expected = {"ap": 51.667, "af": 12.5, "faa": 51.667, "caa": 50.556, "ffm": 15, "bwt": -12.5, "gain": 31.667}
    expected |= {"mft": 60, "mfn": 51.667, "maa": 50.556}
    assert summarize([[50], [40, 60], [55, 30, 70]], [10, 20, 30]) == pytest.approx(expected, abs=1e-3)


def test_af_is_negative_when_an_old_task_improves():
    metrics = summarize([[50], [54, 60]], [0, 0])
    assert (metrics["af"], metrics["ffm"]) == (-4, 0)


def test_one_task_has_no_forgetting_to_measure():
    means = dict.fromkeys(["ap", "faa", "caa", "mft", "mfn", "maa"], 42)
    assert summarize([[42]], [40]) == means | {"af": None, "ffm": None, "bwt": None, "gain": 2}


@given(matrices)
def test_ffm_is_never_below_zero_or_af(matrix):
    metrics = summarize(matrix, matrix[-1])
    assert metrics["ffm"] >= max(0, metrics["af"]) - 1e-9
    assert metrics["af"] >= -metrics["bwt"] - 1e-9


def test_a_sequence_may_begin_with_several_tasks():
    found = summarize([[50, 40], [45, 41, 70]], [0, 0, 0])
    assert [found[name] for name in ("af", "ffm", "bwt", "mft")] == pytest.approx([2, 2.5, -2, 160 / 3])
