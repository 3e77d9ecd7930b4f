import csv
import json
import shutil
from unittest.mock import patch

import pytest

from lavis_cl import TrainedModel
from lavis_cl.backbones import Backbone
from lavis_cl.cli import main
from lavis_cl.errors import UserError
from tests.tiny_runs import ONE_TASK, adapter, config, results, same, samples, tensors, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]

LAST = "datasets.scenes.task_order=[shape]"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_file(path, split, *tasks, with_task=True):
    """Some of the scenes' questions as a user's file. Its pictures have names that other files use too."""
    groups = samples(path, f"datasets.scenes.task_order=[{','.join(tasks)}]")
    records = [sample.record for task in tasks for sample in groups[split, task]]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        rows = [[r.image.partition("-")[2], r.question, r.target, r.task] for r in records]
        csv.writer(file).writerows(row[: 3 + with_task] for row in [["image", "question", "answer", "task"], *rows])
    for sample in (sample for task in tasks for sample in groups[split, task]):
        (path.parent / sample.record.image.partition("-")[2]).write_bytes(sample.image.read())
    return path


def test_a_task_learned_later_equals_that_of_an_unbroken_run(finished_run, tmp_path):
    base = f"run.continue_from={finished_run / 'checkpoints/task_02'}"
    later = train(tmp_path, LAST, base)
    assert same(tensors(tmp_path, 3), tensors(finished_run, 3))
    assert later["matrix"] == [results(finished_run)["matrix"][2][2:]] and later["metrics"]["af"] is None
    assert [run["tasks"] for run in later["continued_from"]] == [["count", "location"]]
    assert train(tmp_path, LAST, base)["complete"]
    with pytest.raises(UserError, match="did not start from this"):
        train(tmp_path, LAST, f"run.continue_from={finished_run / 'checkpoints/task_01'}")
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "report")]) == 0


def test_learn_needs_no_old_training_data_and_leaves_the_old_run_alone(tmp_path, capsys):
    old, new, data = tmp_path / "old", tmp_path / "new", tmp_path / "data"
    write_file(data / "train/train.csv", "train", "count", "location")
    write_file(data / "test.csv", "test", "count", "location")
    files = {
        "root": str(data),
        "train_file": "train/train.csv",
        "test_file": "test.csv",
        "cache_dir": str(tmp_path / "cache"),
    }
    project = config(old).sections() | {"datasets": {"custom": files}}
    (tmp_path / "project.yaml").write_text(json.dumps(project))
    assert main(["train", "--cfg-path", str(tmp_path / "project.yaml")]) == 0
    shutil.rmtree(data / "train")
    shutil.rmtree(tmp_path / "cache")
    before = contents(old)

    train_file = write_file(tmp_path / "a/new.csv", "train", "shape", with_task=False)
    test_file = write_file(tmp_path / "b/new.csv", "test", "shape", with_task=False)
    old_test = write_file(tmp_path / "c/count.csv", "test", "count")
    old_test.write_text(old_test.read_text().replace(",count", ",Count"))
    flags = ["--train", train_file, "--test", test_file, "--task", "shape", "--old-test", old_test, "--old-benchmark"]
    capsys.readouterr()
    assert main(["learn", *map(str, [old, *flags, "--out", new])]) == 0
    changes = json.loads((new / "verdict.json").read_text())["changes"]
    assert {change["name"]: change["before"] for change in changes} == dict(
        zip(("count", "location"), results(old)["matrix"][-1], strict=True)
    )
    assert contents(old) == before and same(adapter(tensors(new, 3), "vqa_0"), adapter(tensors(old, 2), "vqa_0"))
    assert results(new / "sequence")["tasks"] == ["count", "location", "shape"]

    assert (
        main(
            [
                "learn",
                *map(
                    str,
                    [new, "--train", write_file(tmp_path / "d/x.csv", "train", "color"), "--out", tmp_path / "newer"],
                ),
            ]
        )
        == 0
    )
    assert "Scored on the TRAINING questions" in capsys.readouterr().out
    assert TrainedModel(tmp_path / "newer").tasks == ["count", "location", "shape", "color"]

    (data / "test.csv").write_text((data / "test.csv").read_text().replace("How many", "How few"))
    copy = shutil.copytree(old / "checkpoints/task_02", tmp_path / "copy")
    assert main(["learn", *map(str, [copy, *flags, "--out", tmp_path / "other"])]) == 1
    assert "its files have changed" in capsys.readouterr().err


def test_what_cannot_be_learned_later_is_refused(finished_run, tmp_path, capsys):
    file = write_file(tmp_path / "color.csv", "train", "color")
    for flags, message in (
        (["--train", write_file(tmp_path / "old.csv", "train", "count")], "has learned the task 'count' already"),
        (["--train", file, "--task", "other"], "line 2: this question is of the task 'color'"),
        (["--train", tmp_path / "gone.csv"], "gone.csv is not a file"),
        (["--train", file, "--old-test", file], "none is a configured task"),
        (["--train", file, "--options", "model.method.name=vanilla"], "trained with other settings"),
        (["--train", file, "--options", "run.output_dir=elsewhere"], "follows from the other arguments"),
        (["--train", file, "--out", finished_run / "more"], "needs a folder outside it"),
    ):
        assert main(["learn", *map(str, [finished_run, "--out", tmp_path / "new", *flags])]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_after_disjoint_answers_a_new_task_keeps_its_own_and_may_not_reuse_a_style(tmp_path, capsys):
    train(tmp_path / "old", "datasets.scenes.answers=disjoint", LAST)
    file = write_file(tmp_path / "color.csv", "train", "color")
    command = ["learn", *map(str, [tmp_path / "old", "--train", file, "--out", tmp_path / "new"])]
    assert main([*command, "--options", "datasets.custom.answers=disjoint"]) == 1
    assert "would get the disjoint answers of 'shape'" in capsys.readouterr().err
    assert main([*command, "--old-benchmark"]) == 0
    model, image = TrainedModel(tmp_path / "new"), next(tmp_path.glob("*.png"))
    with patch.object(Backbone, "generate_texts", return_value=["it's red"]):
        replies = [model.ask(image, question) for question in ("Which shape is red?", "What color is the circle?")]
    assert [(reply.expert, reply.answer) for reply in replies] == [("shape", "red"), ("color", "it's red")]


def test_with_the_old_tests_the_report_has_the_whole_sequence(finished_run, tmp_path):
    train(tmp_path / "old", "datasets.scenes.task_order=[count,location]")
    files = [
        part
        for split in ("train", "test")
        for part in (f"--{split}", write_file(tmp_path / f"{split}/x.csv", split, "shape"))
    ]
    assert main(["learn", *map(str, [tmp_path / "old", *files, "--old-benchmark", "--out", tmp_path / "new"])]) == 0
    joined = results(tmp_path / "new/sequence")
    assert (
        joined["tasks"] == ["count", "location", "shape"]
        and joined["matrix"][:2] == results(finished_run)["matrix"][:2]
    )
    (a,), (b, c), (d, e, new) = joined["matrix"]
    assert [new] == results(tmp_path / "new")["matrix"][0]
    assert joined["metrics"]["af"] == pytest.approx((max(a, b) - d + c - e) / 2, abs=0.02)
    assert main(["report", str(tmp_path / "new"), "--out", str(tmp_path / "report")]) == 0
    assert "count,location,shape,AP,AF" in (tmp_path / "report/tables/main.csv").read_text()
    assert main(["rescore", str(tmp_path / "new"), "--scorer", "gqa"]) == 0
    rescored = results(tmp_path / "new/rescored/gqa")
    assert (rescored["matrix"], rescored["metrics"]) == (joined["matrix"], joined["metrics"])
    assert main(["report", str(tmp_path / "new/rescored/gqa"), "--out", str(tmp_path / "report")]) == 0


def test_the_sequence_is_whole_although_the_old_run_kept_one_checkpoint(tmp_path):
    train(tmp_path / "old", *ONE_TASK, "run.keep_checkpoints=1")
    files = [f"--{s}={write_file(tmp_path / s / 'x.csv', s, 'shape', 'color')}" for s in ("train", "test")]
    assert main(["learn", str(tmp_path / "old"), *files, "--old-benchmark", "--out", str(tmp_path / "new")]) == 0
    assert [len(row) for row in results(tmp_path / "new/sequence")["matrix"]] == [1, 2, 3]


def test_scores_on_training_questions_never_join_those_on_test_questions(tmp_path, caplog):
    train(tmp_path / "old", *ONE_TASK)
    file = write_file(tmp_path / "train/x.csv", "train", "shape")
    assert (
        main(["learn", *map(str, [tmp_path / "old", "--train", file, "--old-benchmark", "--out", tmp_path / "new"])])
        == 0
    )
    assert "reported apart" in caplog.text and not (tmp_path / "new/sequence").exists()
