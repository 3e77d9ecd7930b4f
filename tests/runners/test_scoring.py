"""Reusing answers and regrouping batches change no prediction."""

import shutil
from unittest.mock import patch

import pytest

from lavis_cl.experiments import driver
from lavis_cl.methods.dual_moe import DualMoE, vqa
from lavis_cl.runners import scoring, source_code
from tests import random_runs, tiny_runs
from tests.tiny_runs import SMALL_MOE, config, predictions, train

ROWS = ["task_01", "task_02", "task_03"]
ROWS_ONLY = ["run.shuffled_control=false", "run.score_experts=false"]
WAVERING = "model.method.router_steps=3"  # a poor router, so that routes change


def answered(runs, folder, *options):
    """How many test questions were put to an expert."""
    with patch.object(scoring, "predict", autospec=True, side_effect=scoring.predict) as step:
        runs.train(folder, *options)
    asked = sum(len(call.args[1]) for call in step.call_args_list)
    return asked - sum(len(predictions(folder, s)) for s in ("zero_shot", "compositional", "compositional_zero_shot"))


def test_reused_answers_equal_fresh_ones_in_every_stage(tmp_path):
    stages = train(tmp_path / "reused", WAVERING)["stages"]
    with patch.object(DualMoE, "experts_are_final", False):
        train(tmp_path / "fresh", WAVERING)
    assert {"shuffled_images", "expert_03", "compositional"} <= stages.keys()
    for stage in stages:
        assert predictions(tmp_path / "reused", stage) == predictions(tmp_path / "fresh", stage)


def test_before_the_last_row_a_question_is_answered_again_only_by_another_expert(tmp_path):
    count = answered(tiny_runs, tmp_path, WAVERING, *ROWS_ONLY)
    early, last = (
        {(p["id"], p["expert"]) for stage in stages for p in predictions(tmp_path, stage)}
        for stages in (ROWS[:2], [ROWS[2], "true_task"])
    )
    assert count == len(early) + len(last) < 7 + 14 + 21 + 21


def nudging_the_first_expert(*after):
    finish = DualMoE.end_task

    def end_task(self, task):
        for parameter in self.backbone.adapters.parameters(vqa(0)).values():
            parameter.data *= 1.001 if task.name in after else 1
        return finish(self, task)

    return patch.object(DualMoE, "end_task", end_task)


def unchanged(results):
    return [log.get("experts_unchanged") for log in results["training"]]


@pytest.mark.parametrize(
    ("tasks", "wanted"),
    [(tiny_runs.TASKS, [True, None, None]), (["location"], [True, None, True]), (["shape"], [True, True, None])],
)
def test_an_old_expert_that_changes_ever_so_little_is_noticed_in_that_task(tmp_path, caplog, tasks, wanted):
    with nudging_the_first_expert(*tasks):
        assert unchanged(train(tmp_path, *ROWS_ONLY)) == wanted
    assert "none is reused" in caplog.text


def test_the_experts_of_an_earlier_run_are_checked_too(tmp_path, finished_run):
    later = [f"run.continue_from={finished_run}", "datasets.scenes.task_order=[color,judge]"]
    with nudging_the_first_expert("judge"):
        assert unchanged(train(tmp_path, *later)) == [True, None]


def test_no_answer_is_reused_in_a_run_that_goes_on_under_other_code(tmp_path):
    def stop_in_the_second_task(self, name, add=DualMoE.add_task):
        if self.tasks:
            raise KeyboardInterrupt
        add(self, name)

    with patch.object(DualMoE, "add_task", stop_in_the_second_task), pytest.raises(KeyboardInterrupt):
        train(tmp_path, *ROWS_ONLY)
    with (
        patch.object(source_code, "_examine", return_value=("edited", [])),
        patch.object(scoring.Scoring, "row", autospec=True, side_effect=scoring.Scoring.row) as row,
    ):
        assert unchanged(train(tmp_path, *ROWS_ONLY, "run.accept_edits=true")) == [True] * 3
    assert [call.args[-1] for call in row.call_args_list] == [False, False]


def test_a_subclass_does_not_inherit_the_promise_that_experts_are_final(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from lavis_cl.methods import register_method\nfrom lavis_cl.methods.dual_moe import DualMoE\n"
        "@register_method('heir')\nclass Heir(DualMoE): pass\n"
    )
    own = ["model.method.name=heir", f"model.method_file={tmp_path}/mine.py", *SMALL_MOE, *random_runs.QUICK_MOE]
    with patch.dict("lavis_cl.methods.registry.METHODS"):
        assert (
            answered(random_runs, tmp_path / "run", *own, *ROWS_ONLY) == 7 + 14 + 21 + 21
        )  # the rows, and the true tasks


@pytest.mark.parametrize("method", [[], ["model.method.name=vanilla"]])
def test_sorted_batches_answer_as_single_questions_do(tmp_path, finished_run, method):
    if not method:  # the runner then only loads it
        shutil.copytree(finished_run, tmp_path, dirs_exist_ok=True)
    settings = config(tmp_path, *method)
    with driver.training_runner(settings, driver.training_data(settings)) as runner:
        runner.train()
    alone = []
    for part in runner.benchmark.splits["test"].values():
        for batch in runner.sources["eval"].load(part.images, [[record] for record in part.records]):
            alone.append((batch.records[0].id, runner.model.answer(batch.features, batch.questions)[0].text))
    assert sorted((line["id"], line["prediction"]) for line in predictions(tmp_path, "task_03")) == sorted(alone)
