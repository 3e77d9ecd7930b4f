"""The speed benchmark's two sides do the same work. Their times are not judged here."""

import json
import runpy
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest

from lavis_cl.methods.dual_moe import DualMoE
from tests.tiny_runs import CHECKOUT

pytestmark = pytest.mark.slow

SHALLOW = {
    "vit_config": {"depth": 1},
    "qformer_config": {"num_hidden_layers": 1},
    "t5_config": {"num_layers": 1, "num_decoder_layers": 2},
}


def wrong_expert(self, expert, features, questions):
    return self.answer_with("vqa_0", features, questions)


@pytest.mark.parametrize("is_broken", [False, True])
def test_it_passes_only_if_we_agree_with_lavis(is_broken, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--tasks=3", "--train-images=4", "--test-images=2", "--device=cpu"])
    script = runpy.run_path(str(CHECKOUT / "benchmarks/speed.py"))["main"].__globals__
    script["apart"] = lambda function, *arguments: function(*arguments)
    small = script["workload"].SMALL
    for part, sizes in SHALLOW.items():
        monkeypatch.setitem(small, part, small[part] | sizes)
    with patch.object(DualMoE, "answer_as", wrong_expert) if is_broken else nullcontext():
        assert script["main"]() == is_broken
    report = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert {"train", "fusion", "evaluation", "total", "peak_gb"} <= report.keys()
    assert (report["agreement"]["equal"]["later_experts_answers"] < 1) == is_broken
