import re
from dataclasses import replace

import pytest

from lavis_cl.metrics.disjoint import PREFIXES, styles_for
from lavis_cl.metrics.predictions import Prediction
from lavis_cl.metrics.scorers import Rules, score_stage
from lavis_cl.metrics.stages import NAME_PATTERN, Kind, Stage
from lavis_cl.metrics.tally import tally


def figures_of(stages, tasks, novel=None):
    named = {Stage.named(name): lines for name, lines in stages.items()}
    return tally(named, Rules(dict.fromkeys(tasks, "gqa"), novel=novel))


def lines(expert=None, combines=(), **scores):
    """Each task's questions are in the object groups 5, 1, 5, 1, ..."""
    return [
        Prediction(f"{task}{n}", task, combines, (5, 1)[n % 2], "", "", ("yes",), "002", expert, score)
        for task, values in scores.items()
        for n, score in enumerate(values)
    ]


def test_the_oracle_takes_the_best_expert_for_each_question():
    stages = {
        "zero_shot": lines(a=[0, 0, 0, 0]),
        "checkpoint": lines("a", a=[1, 0, 0.3, 0]),
        "expert_01": lines("a", a=[1, 0, 0.3, 0]),
        "expert_02": lines("b", a=[1, 0.6, 0, 0]),
    }
    assert figures_of(stages, ["a"]).experts.model_dump() == {
        "names": ["a", "b"],
        "matrix": [[32.5], [40]],
        "oracle": [47.5],
    }


def test_novel_composition_leaves_out_the_first_task():
    stages = {
        "zero_shot": lines(a=[0, 0], b=[0, 0], c=[0, 0], d=[0, 0]),
        "task_01": lines(a=[1, 1]),
        "task_02": lines(a=[1, 1], b=[0.9, 1]),
        "task_03": lines(a=[0, 0], b=[0.6, 1], c=[1, 0.3]),
        "task_04": lines(a=[0, 0], b=[0.3, 1], c=[0.9, 0.6], d=[0, 0.2]),
    }
    novel = {"group": 5, "first_task": "a", "reported_tasks": ["c", "d"]}
    figures = figures_of(stages, [*"abcd"], novel).novel_composition
    assert figures["novel"].pop("matrix") == [[90], [60, 100], [30, 90, 0]]
    assert figures["novel"] == pytest.approx({"ap": 40, "af": 35, "ap_reported": 45, "af_reported": 10})
    assert (figures["seen"]["ap"], figures["seen"]["af"]) == (60, -15)


def test_compositional_questions_are_scored_overall_and_per_combination():
    def stage(first, second):
        return lines(combines=("b", "a"), tagged=first) + lines(combines=("a", "c"), tagged=second)

    stages = {
        "zero_shot": lines(a=[0]),
        "compositional_zero_shot": stage([0], [1, 0, 0]),
        "compositional": stage([1], [1, 1, 0]),
    }
    assert figures_of(stages, ["a"]).compositional["tagged"] == {
        **{"questions": 4, "zero_shot": 25, "accuracy": 75},
        "combinations": [
            {"tasks": ["a", "b"], "questions": 1, "zero_shot": 0, "accuracy": 100},
            {"tasks": ["a", "c"], "questions": 3, "zero_shot": 33.33, "accuracy": 66.67},
        ],
    }


def test_a_tasks_code_counts_as_yes_in_compositional_tests_only():
    rules = Rules({"a": "gqa"}, {"a": "gqa"}, styles_for("ab", PREFIXES))
    stages = map(Stage.named, ("compositional", "task_01"))
    assert [score_stage(stage, lines(a=[0]), rules)[0].score for stage in stages] == [1, 0]


def test_stages_keep_their_stored_names():
    names = "zero_shot blind task_03 future_100 general_00 checkpoint true_task shuffled_images compositional_zero_shot"
    names = [*names.split(), "compositional", "expert_01", "compositional_expert_12"]
    assert [Stage.named(name).kind for name in names] == list(Kind)
    assert all(Stage.named(name).name == name and re.fullmatch(NAME_PATTERN, name) for name in names)


def test_a_general_answer_is_tidied_as_its_reference_was():
    line = replace(lines(a=[0])[0], prediction="O\u2019Hare", references=["O'Hare"])
    assert score_stage(Stage.named("general_01"), [line], Rules({}, {"a": "relaxed"}))[0].score == 1
