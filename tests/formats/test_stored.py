"""What each format version wrote must open in every later release. Never write the folders beside this file anew."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from lavis_cl import TrainedModel, UserError
from lavis_cl.cli import main
from lavis_cl.datasets.records import Sample
from lavis_cl.datasets.shards import ShardSet
from lavis_cl.models.continual import ContinualModel
from lavis_cl.runners import driver
from lavis_cl.runners.batches import BatchSource
from lavis_cl.runners.continual import ContinualRunner
from lavis_cl.runners.experiment import Experiment
from lavis_cl.storage.checkpoint import Checkpoint
from lavis_cl.storage.stored_run import StoredRun
from tests.tiny_runs import predictions, results

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, params=["v1"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "copy"))


def test_the_checkpoint_gives_the_recorded_answers_to_the_stored_shards():
    config = Experiment("project.yaml", ["model.checkpoint=finished"])
    model = ContinualModel(config.model)
    model.restore(Checkpoint.find("finished"))
    source = BatchSource(model, config.image_processors["eval"], Path("cache"), config.run)
    parts = [ShardSet(folder) for folder in sorted(Path("shards").glob("test-*"))]
    batch = source.fetch([Sample(record, part.images[record.image]) for part in parts for record in part.records])
    answers = [(a.text, model.method.tasks[a.expert]) for a in model.answer(batch.features, batch.questions)]
    assert answers == [(line["prediction"], line["expert"]) for line in predictions(Path("finished"), "task_02")]
    assert [text for text, _ in answers] != [line["prediction"] for line in predictions(Path("finished"), "zero_shot")]


def test_the_results_can_be_reported_and_reproduced():
    assert main(["report", "finished", "--out", "report"]) == 0
    recorded = results(Path("finished"))
    assert f"{recorded['metrics']['ap']:.2f}" in Path("report/tables/main.md").read_text("utf-8")
    scored = driver.evaluate(Experiment("project.yaml", ["model.checkpoint=finished"])).as_stored()
    assert (scored["matrix"], scored["zero_shot"]) == (recorded["matrix"][-1:], recorded["zero_shot"])


def resume(*extra):
    options = ["run.output_dir=stopped", "model.method.name=er", "model.method.memory_size=4", *extra]
    return main(["train", "--cfg-path", "project.yaml", "--options", *options])


def test_a_run_with_a_buffer_that_stopped_within_a_task_finishes(caplog):
    assert resume() == 0 and "Resuming after step 9." in caplog.text and results(Path("stopped"))["complete"]


def test_a_run_that_goes_on_with_moved_data_can_be_stopped_again():
    Path("data").rename("moved")
    places = ["datasets.custom.root=moved", "datasets.custom.cache_dir=elsewhere"]
    with patch.object(ContinualRunner, "_score", side_effect=KeyboardInterrupt):
        assert resume(*places) == 130
    assert resume(*places) == 0


def overrate(folder):
    """As a scorer of that version could: it gave the first zero-shot answer credit that today's does not give."""
    run, stored = StoredRun(Path(folder)), results(Path(folder))
    first, *rest = run.predictions("zero_shot")
    lines = [replace(first, prediction="", score=1.0), *rest]
    stored["stages_sha256"]["zero_shot"] = run.write_predictions("zero_shot", lines)
    run.results_file.write_text(json.dumps(stored))


def test_scores_of_a_scorer_that_was_corrected_are_not_mixed_with_new_ones(caplog, capsys):
    overrate("stopped"), overrate("finished")
    assert resume() == 0 and "stored answers are scored again" in caplog.text
    assert StoredRun(Path("stopped")).predictions("zero_shot")[0].score == 0
    assert main(["report", "finished", "--out", "report"]) == 0 and "would change" in caplog.text
    assert main(["report", "finished", "stopped", "--out", "report"]) == 1 and "rescore" in capsys.readouterr().err
    assert main(["rescore", "finished", "--scorer", "text", "--out", "copy"]) == 0
    assert main(["report", "copy", "stopped", "--out", "report"]) == 0


def test_a_file_that_only_today_s_rules_refuse_locks_no_stored_run_out(caplog):
    row = {"image": "red.png", "question": "Seat?", "answers": "sofa;couch|settee", "task": "shape"}
    with Path("data/train.jsonl").open("a") as file:
        file.write(f"{json.dumps(row)}\n")
    with pytest.raises(UserError):
        Experiment("project.yaml", ["run.output_dir=new"])
    scored = driver.evaluate(Experiment("project.yaml", ["model.checkpoint=finished"]))
    assert scored.matrix == results(Path("finished"))["matrix"][-1:] and scored.read_as_first_release
    assert "stored by version 0.1" in caplog.text


def test_a_finished_run_is_left_as_it_is_and_can_be_asked_rescored_and_extended():
    before, lines = Path("finished/results.json").read_bytes(), predictions(Path("finished"), "task_02")
    assert main(["train", "--cfg-path", "project.yaml"]) == 0 and Path("finished/results.json").read_bytes() == before
    replies = TrainedModel("finished").ask_each((Path("data", line["image"]), line["question"]) for line in lines)
    assert [reply.answer for reply in replies] == [line["prediction"] for line in lines]
    assert main(["rescore", "finished", "--scorer", "gqa"]) == 0
    Path("data/new.csv").write_text("image,question,answer,task\nred.png,What color is it?,red,color")
    assert main(["learn", "finished", "--train", "data/new.csv", "--old-benchmark", "--out", "later"]) == 0
    assert TrainedModel("later").tasks == [*results(Path("finished"))["tasks"], "color"]


def test_a_figure_that_a_method_s_report_replaced_is_kept_apart():
    stored = results(Path("finished"))
    stored["training"][0]["steps"] = ["mine"]
    Path("finished/results.json").write_text(json.dumps(stored))
    assert StoredRun(Path("finished")).results.training[0].report["method_steps"] == ["mine"]
