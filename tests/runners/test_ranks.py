"""Several ranks, workers and runs at once."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import kills as kill_check
import pytest
from kills_parts.ranks import launch

from tests import forked, random_runs, sabotage
from tests.tiny_runs import ONE_TASK, PROJECT, TASKS, predictions, results, same, tensors

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def fork_server():
    forked.start_server()


def run(ranks, folder, *extra, prepare=None):
    settings = random_runs.options(folder, f"datasets.scenes.cache_dir={folder.parent / 'cache'}", *extra)
    return launch(
        ranks, ["train", "--cfg-path", str(PROJECT), "--options", *settings], folder.with_suffix(".log"), prepare
    )


@pytest.mark.parametrize(("method", "kills"), [("dual_moe", 3), ("er", 1), ("madq", 1)])
def test_sigkill_at_random_moments(method, kills, capsys, monkeypatch):
    monkeypatch.setattr(kill_check, "SMALL", (*kill_check.SMALL, *random_runs.MODEL))
    monkeypatch.setitem(
        kill_check.METHODS, "dual_moe", ("router_steps=3", "router_width=16", "question_decoding.max_new_tokens=4")
    )
    status = kill_check.main(["--methods", method, "--kills", str(kills)])
    report = json.loads(capsys.readouterr().out)[method]
    assert (status, report["faults"]) == (0, []) and sum(report["kills"].values()) == kills


@pytest.mark.parametrize("scenes", [2, 9])
def test_fewer_samples_than_ranks_and_uneven_shards(tmp_path, scenes):
    """Nine scenes make shards of 5 and 4, and two make one shard."""
    sizes = [f"datasets.scenes.train_scenes={scenes}", "datasets.scenes.images_per_shard=5", "run.batch_size_eval=2"]
    sizes += ["run.global_batch_size=8", "run.score_experts=false", "run.shuffled_control=false"]
    for ranks in (1, 3):
        assert (
            run(ranks, tmp_path / str(ranks), *sizes, f"run.num_workers={int(ranks > 1 and scenes > 2)}") == [0] * ranks
        )
        ids = [line["id"] for line in predictions(tmp_path / str(ranks), "task_03")]
        assert sorted(ids) == sorted(f"test-{index:06d}-{task}" for task in TASKS for index in range(7))
    assert predictions(tmp_path / "1", "zero_shot") == predictions(tmp_path / "3", "zero_shot")
    assert results(tmp_path / "1")["training"][0]["steps"] == results(tmp_path / "3")["training"][0]["steps"]


def test_sigterm_to_one_rank_and_its_workers_saves_all_and_other_ranks_can_resume(tmp_path):
    settings = ["run.batch_size_train=2", "run.score_experts=false", "run.shuffled_control=false"]
    settings += ["datasets.scenes.task_order=[count,location]"]
    stop = partial(sabotage.at_step, "location", 2, 1, sabotage.terminate)
    assert run(2, tmp_path / "whole", *settings) == [0, 0]
    for name, ranks in (("same", 2), ("fewer", 1)):
        assert run(2, tmp_path / name, *settings, f"run.num_workers={ranks - 1}", prepare=stop) == [143, 143]
        assert run(ranks, tmp_path / name, *settings) == [0] * ranks
        log = (tmp_path / f"{name}.log").read_text()
        assert "Stopped by SIGTERM: task 'location' is saved after step 2" in log and "Traceback" not in log
        assert ("no longer bit-exact" in log) == (ranks == 1)
        assert results(tmp_path / name)["training"][1]["steps"] == results(tmp_path / "whole")["training"][1]["steps"]
    assert same(tensors(tmp_path / "same", 2), tensors(tmp_path / "whole", 2))


def test_ranks_answer_the_same_questions_when_one_resumes_with_other_libraries(tmp_path):
    settings = ["run.batch_size_eval=2", "run.score_experts=false", "run.shuffled_control=false"]
    settings += ["model.method.router=ridge"]  # it routes right, so there are answers to reuse
    stop = partial(sabotage.at_step, "location", 1, 1, sabotage.terminate)
    assert run(2, tmp_path / "whole", *settings) == [0, 0]
    assert run(2, tmp_path / "mixed", *settings, prepare=stop) == [143, 143]
    assert run(2, tmp_path / "mixed", *settings, prepare=partial(sabotage.other_libraries, 1)) == [0, 0]
    assert predictions(tmp_path / "mixed", "task_02") == predictions(tmp_path / "whole", "task_02")


def test_two_runs_build_the_same_shards_and_cache_at_once(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda name: run(1, tmp_path / name), "ab")) == [[0], [0]]
    assert same(tensors(tmp_path / "a", 3), tensors(tmp_path / "b", 3))
    assert not list(tmp_path.rglob("*.tmp"))


def test_while_the_first_rank_builds_shards_the_others_wait_without_a_clock(tmp_path):
    slow = partial(sabotage.slow_shards, tmp_path / "waited")
    assert run(2, tmp_path / "run", *ONE_TASK, f"datasets.scenes.cache_dir={tmp_path}", prepare=slow) == [0, 0]
    assert float((tmp_path / "waited").read_text()) < 1
