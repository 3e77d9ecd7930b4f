from unittest.mock import patch

import pytest

from lavis_cl.cli import main
from lavis_cl.methods.registry import METHODS
from tests.tiny_runs import ONE_TASK, PROJECT, SMALL, results

pytestmark = pytest.mark.slow


def run(command, out, *arguments):
    options = [*SMALL, ONE_TASK[0], "run.shuffled_control=false"]
    return main([command, "--cfg-path", str(PROJECT), "--out", str(out), "--options", *options, *arguments])


def test_the_best_on_validation_data_is_the_only_one_tested(tmp_path, capsys):
    fewer = ["--while-tuning", "datasets.scenes.train_scenes=16"]
    arguments = ["--methods", "vanilla", "--try", "run.init_lr=5,0.02", "--seeds", "3", "4", *fewer]
    assert run("tune", tmp_path, *arguments) == 0
    trials, finals = ([results(path) for path in tmp_path.glob(f"{part}runs/*/*")] for part in ("tuning/", ""))
    assert [(trial["split"], trial["seed"], trial["training"][0]["samples"]) for trial in trials] == [
        ("val", 3, 16)
    ] * 2
    scores = {trial["config"]["run"]["init_lr"]: trial["metrics"]["ap"] for trial in trials}
    assert scores[0.02] > scores[5]
    tested = sorted((final["split"], final["seed"], final["config"]["run"]["init_lr"]) for final in finals)
    assert tested == [("test", 3, 0.02), ("test", 4, 0.02)] and finals[0]["training"][0]["samples"] == 25
    assert f"run.init_lr=0.02,{scores[0.02]:.2f},yes" in (tmp_path / "report/tables/tuning.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "vanilla", "er memory_size=3,4"], "as many trials as the others"),
        (["--methods", "vanilla"], "nothing to choose"),
        (["--methods", "er memory_size=3,many"], "memory_size"),
        (["--methods", "er memory_size=3,4", "--while-tuning", "run.eval_split=test"], "run.eval_split"),
        (["--methods", "er memory_size=3,4", "--label", "err", "Replay"], "did you mean 'er'"),
        (["--methods", "er memory_size=3,4", "--columns", "ap", "tasks", "BWD"], "did you mean 'BWT'"),
    ],
)
def test_an_unfair_or_mistyped_search_is_refused_before_it_starts(tmp_path, capsys, arguments, message):
    assert run("tune", tmp_path / "out", *arguments) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_only_the_runs_of_an_edited_method_are_run_again_and_the_old_are_kept(tmp_path, capsys):
    file, out = tmp_path / "my_method.py", tmp_path / "out"
    assert main(["init", "method", "--out", str(file)]) == 0
    file.write_text(file.read_text() + "# a process imports each content once, and other tests use the starter\n")
    arguments = [f"model.method_file={file}", "--methods", "vanilla", "my_method", "--no-report"]
    with patch.dict(METHODS):
        assert run("compare", out, *arguments) == 0
    before = {name: results(out / f"runs/{name}/seed_0") for name in ("vanilla", "my_method")}
    file.write_text(file.read_text() + "# a comment\n")
    with patch.dict(METHODS):
        assert run("compare", out, *arguments) == 1 and "1 of the 2 runs" in capsys.readouterr().err
        assert run("compare", out, *arguments, "--rerun-stale") == 0
    assert results(out / "runs/vanilla/seed_0") == before["vanilla"]
    assert results(out / "stale/my_method/seed_0.1") == before["my_method"] != results(out / "runs/my_method/seed_0")
