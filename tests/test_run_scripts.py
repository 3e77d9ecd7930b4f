"""The papers' comparisons are planned, which checks every run's configuration, and not trained."""

import runpy
import shutil
import subprocess
from unittest.mock import patch

import pytest

from lavis_cl.cli import main
from lavis_cl.methods.registry import METHODS, file_sha256
from tests.made_up_files import write_gqa, write_json, write_vqa
from tests.tiny_runs import CHECKOUT


def planned(folder, script, *arguments):
    shutil.copytree(CHECKOUT / "run_scripts", folder / "run_scripts")
    (folder / "projects").symlink_to(CHECKOUT / "projects")
    (python := folder / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    command = ["bash", folder / "run_scripts" / script, "2", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    words = done.stdout.splitlines()
    with patch("lavis_cl.runners.sweep.run_all") as run_all, patch("lavis_cl.cli._write_report"):
        assert "--nproc_per_node=2" in words and main(words[words.index("compare") :]) == 0
    return run_all.call_args.args[0]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (root := tmp_path / "my data #1").mkdir()
    write_vqa(root, [])
    write_gqa(root, train={}, test={})
    for name in (
        "ood_val_tail",
        *(f"vqacp_v2_{a}_{b}" for a in ("train", "test") for b in ("questions", "annotations")),
    ):
        write_json(root / f"{name}.json", {})
    return root


def test_the_first_papers_comparison(root):
    configs = planned(root, "compare_vqacl.sh", root, "--seeds", "0", "1")
    assert len(configs) == 24 and {config.run.init_lr for config in configs} == {1e-5}


@pytest.mark.parametrize(
    ("experiment", "benchmark", "runs"),
    [("main", "uco_vqa", 11), ("blip2", "uco_gqa", 6), ("momentum", "uco_gqa", 5), ("orders", "uco_gqa", 18)],
)
def test_the_second_papers_comparisons(root, experiment, benchmark, runs):
    configs = planned(root, "compare_uco.sh", experiment, benchmark, "shifted", root, root)
    assert (
        len({(config.model.method_name, repr(config.model.method), *config.builder.tasks) for config in configs})
        == runs
    )


def test_the_scenes_comparison_gives_every_method_three_settings():
    grid = runpy.run_path(str(CHECKOUT / "run_scripts/compare_scenes.py"))["GRID"]
    ours = {name: 3 for name, method in METHODS.items() if not file_sha256(method)}
    assert {method.split()[0]: len(set(values)) for method, (_, values) in grid.items()} == ours
