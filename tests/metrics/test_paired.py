import numpy as np
import pytest

from lavis_cl.metrics.paired import paired_interval


def test_one_pair_has_the_margin_of_its_questions():
    # The differences have mean 0.25 and a standard deviation of 0.5, so a standard error of 25 points.
    assert paired_interval([np.array([[1, 0, 0, 0]])]) == pytest.approx((25, 25 - 49, 25 + 49), abs=0.01)


def test_runs_that_differ_alike_on_all_questions_have_students_margin():
    runs = np.array([[0.1] * 3, [0.2] * 3, [0.3] * 3])
    margin = 4.3027 * 10 / 3**0.5
    assert paired_interval([runs, runs[:, :2]]) == pytest.approx((20, 20 - margin, 20 + margin), abs=0.01)


def test_tasks_count_equally_and_a_single_question_has_no_interval():
    assert paired_interval([np.ones((1, 1)), np.zeros((1, 9))]) == (50, None, None)
