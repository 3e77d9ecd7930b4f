"""Both stacks compute what across/make.py stored from the LAVIS stack, and can load each other's adapters."""

import json
import platform
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.backbones.across.make import HERE, MODELS, TINY, measure
from tests.small_models import build


@pytest.mark.parametrize("name", MODELS)
def test_logits_answers_fingerprints_and_new_adapters_are_the_stored_ones(name):
    if name == "random" and platform.machine() != "x86_64":
        pytest.skip("normal random numbers differ in the last bit between kinds of processor")
    exact, logits = measure(MODELS[name])
    torch.testing.assert_close(logits, load_file(HERE / "logits.safetensors")[name], atol=1e-4, rtol=1e-4)
    assert exact == json.loads((HERE / "exact.json").read_text())[name]


def test_a_released_checkpoint_has_this_stack_s_fingerprint_and_adapter_keys():
    folder = Path(__file__).parents[1] / "formats/v1/finished/checkpoints/task_02"
    backbone = build(TINY).backbone
    backbone.adapters.add("vqa_0")
    assert json.loads((folder / "checkpoint.json").read_text())["backbone_fingerprint"] == backbone.fingerprint
    stored = {key for key in load_file(folder / "tensors.safetensors") if key.startswith("adapters/vqa_0/")}
    assert stored == {f"adapters/vqa_0/{key}" for key in backbone.adapters.parameters("vqa_0")}
