"""A run knows the code that made it."""

import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from lavis_cl.cli import main
from lavis_cl.experiments.preflight import check_training, is_stale
from lavis_cl.runners import source_code
from tests.tiny_runs import CHECKOUT, PROJECT, SMALL, config, results

METHOD = """
import my_helpers.weights
from lavis_cl.methods import Vanilla, register_method

@register_method("helped")
class Helped(Vanilla):
    def unused(self):
        from my_helpers import late
"""


@pytest.fixture
def edit(tmp_path):
    """Replaces text in a copy of the package, which a new process would then load."""
    package = tmp_path / "lavis_cl"
    shutil.copytree(CHECKOUT / "lavis_cl", package, ignore=shutil.ignore_patterns("assets", "projects", "__pycache__"))

    def replace(file, old, new):
        text = (package / file).read_text()
        assert old in text
        (package / file).write_text(text.replace(old, new))

    with patch.object(source_code, "_PACKAGE", package):
        yield replace


@pytest.mark.parametrize(
    "file", ["methods/dual_moe.py", "methods/parts/fusion.py", "runners/training.py", "backbones/blip2/t5.py"]
)
def test_an_edit_to_what_a_run_uses_makes_it_stale(finished_run, edit, file):
    edit(file, "\nfrom lavis_cl", "\nEDITED = 1\nfrom lavis_cl")
    assert is_stale(config(finished_run))
    with pytest.raises(Exception, match=f"another version of lavis_cl.{file[:-3].replace('/', '.')};"):
        check_training(config(finished_run))
    accepted = config(finished_run, "run.accept_edits=true")
    assert not is_stale(accepted)
    check_training(accepted)


def test_an_edit_that_cannot_change_a_run_leaves_it_finished(finished_run, edit):
    for file in ("methods/er.py", "methods/__init__.py", "reports/tables.py", "commands/report.py", "cli.py"):
        edit(file, "\nfrom lavis_cl", "\nEDITED = 1\nfrom lavis_cl")
    edit("methods/dual_moe.py", "\nfrom lavis_cl", '\n\n# A remark.\n"""A docstring."""\nfrom lavis_cl')
    assert not is_stale(config(finished_run))


def test_the_modules_that_a_user_s_file_imports_count(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_helpers").mkdir()
    files = {"__init__": "", "weights": "from . import inner", "inner": "W = 1", "late": "L = 1", "unused": "U = 1"}
    for name, text in files.items():
        Path(f"my_helpers/{name}.py").write_text(text)
    Path("helped.py").write_text(METHOD)
    options = [*SMALL, "datasets.scenes.task_order=[count]", "model.method_file=helped.py"]
    command = ["compare", "--cfg-path", str(PROJECT), "--methods", "helped", "--no-report", "--out", "c", "--options"]
    with patch.dict("lavis_cl.methods.registry.METHODS"):
        assert main([*command, *options]) == 0
        recorded = {name for name in results(Path("c/runs/helped/seed_0"))["code"] if name.startswith("my_")}
        assert recorded == {"my_helpers", "my_helpers.weights", "my_helpers.inner", "my_helpers.late"}
        Path("my_helpers/inner.py").write_text("W = 3")
        assert main([*command, *options]) == 0  # this process still runs the old one
        del sys.modules["my_helpers.inner"]
        assert main([*command, *options]) == 1 and "--rerun-stale" in capsys.readouterr().err
