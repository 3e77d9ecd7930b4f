import numpy as np
import pytest

from lavis_cl.metrics.paired import Differences, paired_interval

ONE_IN_FOUR = Differences(np.array([[1, 0, 0, 0]]), "abcd")


def test_one_pair_has_the_margin_of_its_questions():
    margin = 3.1824 * 25  # the differences have a standard deviation of 0.5, so a standard error of 25 points
    assert paired_interval([ONE_IN_FOUR]) == pytest.approx((25, 25 - margin, 25 + margin), abs=0.01)


def test_asking_the_same_of_the_same_images_again_narrows_nothing():
    twice = Differences(np.tile(ONE_IN_FOUR.scores, 2), "abcdabcd")
    assert paired_interval([twice, ONE_IN_FOUR]) == pytest.approx(paired_interval([ONE_IN_FOUR]))


def test_the_interval_holds_the_truth_19_times_in_20_when_questions_share_images():
    rng, images = np.random.default_rng(0), [str(index // 6) for index in range(180)]
    samples = (rng.normal(size=30).repeat(6) + rng.normal(size=(1, 180)) for _ in range(600))
    intervals = [paired_interval([Differences(scores, images)]) for scores in samples]
    assert np.mean([low < 0 < high for _, low, high in intervals]) == pytest.approx(0.95, abs=0.02)


def test_runs_that_differ_alike_on_all_questions_have_students_margin():
    runs = np.array([[0.1] * 3, [0.2] * 3, [0.3] * 3])
    margin = 4.3027 * 10 / 3**0.5
    found = paired_interval([Differences(runs, "abc"), Differences(runs[:, :2], "de")])
    assert found == pytest.approx((20, 20 - margin, 20 + margin), abs=0.01)


def test_tasks_count_equally_and_a_single_image_has_no_interval():
    tasks = [Differences(np.ones((1, 2)), "aa"), Differences(np.zeros((1, 3)), "bcd")]
    assert paired_interval(tasks) == (50, None, None)
