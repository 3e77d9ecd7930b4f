"""Each paper's script, at a tiny size, through to every table and figure that docs/reproducing.md lists."""

import csv
import os
import re
import subprocess
import sys

import pytest
import yaml

from lavis_cl.contract.fixtures import TEXTS
from lavis_cl.datasets.uco_gqa import _DETAILED_TYPES
from lavis_cl.stack import HAS_LAVIS
from tests.made_up_files import gqa_entry, write_gqa, write_json, write_regions, write_vqa
from tests.tiny_runs import CHECKOUT

pytestmark = pytest.mark.slow

BLIP2 = {"model_type": "tiny", "image_size": 64, "lora": {"rank": 2}}
RUN = {
    "max_epoch": 1,
    "global_batch_size": 4,
    "batch_size_train": 4,
    "num_workers": 0,
    "device": "cpu",
    "init_lr": 0.01,
}


def shrink(folder, name, model, **data):
    project = yaml.safe_load((CHECKOUT / f"projects/{name}.yaml").read_text())
    project["model"] |= model | {"decoding": {"num_beams": 1, "max_new_tokens": 3}}
    if project["model"]["method"]["name"] == "dual_moe":
        project["model"]["method"] |= {"router_steps": 2, "question_decoding": {"num_beams": 1, "max_new_tokens": 8}}
    project["run"] |= RUN
    next(iter(project["datasets"].values())).update(data)
    write_json(folder / f"projects/{name}.yaml", project)


def run(folder, script, *arguments):
    env = os.environ | {
        "VENV": sys.prefix,
        "PROJECTS": str(folder / "projects"),
        "EMBEDDER": "null",
        "PYTHONPATH": str(CHECKOUT),
    }
    done = subprocess.run(
        ["bash", CHECKOUT / "run_scripts" / script, "1", *arguments],
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def listed(paper):
    """By experiment, if the paper has several: the files that the docs promise."""
    text = (CHECKOUT / "docs/reproducing.md").read_text().split(f'## "{paper}"')[1].split("\n## ")[0]
    rows = [row for row in text.splitlines() if row.startswith("| ") and re.search("`(tables|figures)/", row)]
    return [(row.split("`")[1], re.findall(r"`((?:tables|figures)/\w+)`", row)) for row in rows]


def holds(report, names):
    return names and all(any(report.glob(f"{name}[.-]*")) for name in names) and (report / "index.html").exists()


def write_counts_and_colors(root):
    kinds = {"how many": "3", "what color": "green"}
    splits = {1: "train", 2: "train", 3: "test", 4: "test"}
    write_vqa(
        root, [(n, split, kind, f"{kind} is it?", [a] * 10) for n, split in splits.items() for kind, a in kinds.items()]
    )


@pytest.mark.skipif(HAS_LAVIS, reason="LLaVA needs the current stack")
def test_learning_to_compose(tmp_path, small_vlm):
    write_counts_and_colors(root := tmp_path / "my data")
    write_regions(root / "regions.tsv", root.glob("images/*/*"))
    write_json(
        root / "ImgId_cate_map.json", {path.stem: 1 + 8 * ("1.jpg" in path.name) for path in root.glob("images/*/*")}
    )
    write_json(root / "image_data.json", [{"image_id": 70, "coco_id": 3}])
    write_json(root / "val_all_questions.json", {"9": gqa_entry("70")})
    shrink(tmp_path, "vqacl/blip2_flant5xl", BLIP2)
    shrink(tmp_path, "vqacl/llava_7b", small_vlm("assembled"))
    shrink(tmp_path, "vqacl/vl_t5", {"model_type": "tiny"}, region_files=["regions.tsv"])
    run(tmp_path, "reproduce_vqacl.sh", root, "--options", "datasets.vqacl.task_order=[count,color]")

    report = tmp_path / "output/reproduce/vqacl/report"
    assert holds(report, [name for _, names in listed("Learning to Compose") for name in names])
    rows = list(csv.DictReader((report / "tables/by_backbone.csv").read_text("utf-8-sig").splitlines()))
    methods = [row for row in rows if row["coco_gqa"] and "Improvement" not in row["Method"]]
    backbones = ["Tiny VL-T5"] * 7 + ["LLaVA-7B (untuned)"] * 8 + ["Tiny BLIP-2"] * 7
    assert [row["Backbone"] for row in methods] == backbones
    fused = next(row for row in methods if "fusion=true" in row["Method"])
    best = max(float(row["AP"]) for row in methods if not row["Method"].startswith(("dual_moe", "joint")))
    assert [row["Method"] for row in rows[-2:]] == ["Improvement", "Self Improvement"]
    assert float(rows[-2]["AP"].lstrip("'")) == pytest.approx(float(fused["AP"]) - best, abs=0.011)


@pytest.mark.lavis
def test_re_evaluating_continual_vqa(tmp_path):
    from lavis_cl.backbones.lavis.small_blip import write_small_blip

    write_counts_and_colors(tmp_path / "vqa")
    kinds = [kinds.split()[0] for kinds in _DETAILED_TYPES.values()]
    entries = {
        split: {f"{split}{n}": gqa_entry(f"n{split}", kind, answer="green") for n, kind in enumerate(kinds)}
        for split in ("train", "test")
    }
    write_gqa(tmp_path / "gqa", **entries)
    write_json(tmp_path / "gqa/ood_val_tail.json", entries["test"])
    shrink(tmp_path, "uco_gqa/blip_published", write_small_blip(tmp_path / "blip", TEXTS))
    shrink(tmp_path, "uco_gqa/blip2_flant5xl", BLIP2)
    experiments = listed("Re-evaluating Continual VQA")
    assert len(experiments) == 5
    for experiment, names in experiments:
        split, options = (
            ("shifted", [])
            if experiment == "orders"
            else ("standard", ["--options", "datasets.uco_gqa.task_order=[action,color]"])
        )
        run(tmp_path, "compare_uco.sh", experiment, "uco_gqa", split, tmp_path / "gqa", tmp_path / "vqa", *options)
        assert holds(tmp_path / f"output/compare/uco_gqa/{split}/{experiment}/report", names), experiment
