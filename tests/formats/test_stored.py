"""What each format version wrote must open in every later release. Never write the folders beside this file anew."""

import json
import shutil
from pathlib import Path

import pytest

from lavis_cl import TrainedModel
from lavis_cl.cli import main
from lavis_cl.datasets.records import Sample
from lavis_cl.datasets.shards import ShardSet
from lavis_cl.models.continual import ContinualModel
from lavis_cl.runners import driver
from lavis_cl.runners.batches import BatchSource
from lavis_cl.runners.experiment import Experiment
from lavis_cl.storage.checkpoint import Checkpoint
from lavis_cl.storage.stored_run import StoredRun
from tests.tiny_runs import predictions, results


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


def test_a_run_with_a_buffer_that_stopped_within_a_task_finishes(caplog):
    options = ["run.output_dir=stopped", "model.method.name=er", "model.method.memory_size=4"]
    assert main(["train", "--cfg-path", "project.yaml", "--options", *options]) == 0
    assert "Resuming after step 9." in caplog.text and results(Path("stopped"))["complete"]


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
