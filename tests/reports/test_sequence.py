from unittest.mock import patch

import pytest

from lavis_cl.cli import main
from lavis_cl.experiments import driver
from tests.made_up_files import write_photo
from tests.reports.stored import read_table, report
from tests.tiny_runs import TASKS, results

pytestmark = pytest.mark.slow


def test_a_learn_that_was_stopped_before_its_sequence_is_not_reported_as_whole(vanilla_run, tmp_path, capsys):
    new, files = tmp_path / "new", []
    for size, split in enumerate(("train", "test"), 9):
        write_photo(tmp_path / f"{split}.jpg", size)
        (tmp_path / f"{split}.csv").write_text(f"image,question,answer,task\n{split}.jpg,Is it {split}?,yes,photos\n")
        files.append(f"--{split}={tmp_path / split}.csv")
    learn, train = ["learn", str(vanilla_run), *files, "--old-benchmark", "--out", str(new)], driver.train

    def stop_after(experiment):
        train(experiment)
        raise KeyboardInterrupt

    with patch.object(driver, "train", stop_after):
        assert main(learn) == 130
    assert main(["report", str(new), "--out", str(tmp_path / "report")]) == 1
    assert main(["rescore", str(new), "--scorer", "text"]) == 1
    assert capsys.readouterr().err.count("run the same `learn` command again") == 2

    (new / "evaluations").rename(tmp_path / "evaluations")  # as if no old test had been asked for
    caption = (report(tmp_path / "report", new) / "tables/main.md").read_text("utf-8")
    assert "also learned count, location, shape, which these figures do not cover" in caption

    (tmp_path / "evaluations").rename(new / "evaluations")
    assert main(learn) == 0
    out = report(tmp_path / "report", new)
    assert list(read_table(out, "main")["vanilla"])[1:5] == [*TASKS, "photos"]
    joined = results(new / "sequence")
    assert joined["blind"] == [*results(vanilla_run)["blind"], 100]
    assert list(joined["gain_over"]["blind"]["by_task"]) == [*TASKS, "photos"]
    assert "data:image/jpeg" not in (out / "index.html").read_text("utf-8")
