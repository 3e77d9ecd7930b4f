"""BLIP-2 from Hugging Face's checkpoints. hub/make.py saved these with a current transformers."""

import json
import shutil
import weakref
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lavis_cl.backbones.hub import HubCheckpoint
from lavis_cl.errors import UserError
from lavis_cl.stack import HAS_LAVIS
from tests.small_models import build

HUB = Path(__file__).parent / "hub"
TYPES = {"t5": "hf_flant5xl", "opt": "hf_opt2.7b"}


def load(language, folder=None, **changes):
    section = {"arch": f"blip2_{language}_cl", "model_type": TYPES[language], "image_size": 28}
    return build(section, pretrained=str(folder or HUB / language), **changes)


@pytest.mark.parametrize("language", TYPES)
def test_logits_equal_those_of_transformers(language):
    model, path = load(language), HUB / f"{language}_expected.safetensors"
    with safe_open(path, "pt") as file:
        about, expected = json.loads(file.metadata()["about"]), load_file(path)
    fused = model.backbone.encode_prompts(model.encode_images(expected["pixels"]), about["prompts"])
    ours = model.backbone.decode(fused, about["answers"])
    for row, (logits, mask) in enumerate(zip(ours.logits, ours.mask.bool(), strict=True)):
        torch.testing.assert_close(logits[mask], expected[f"logits_{row}"], atol=1e-4, rtol=1e-4)
    assert len(model.answer(model.encode_images(expected["pixels"]), ["why?", "who?"])) == 2


@pytest.mark.skipif(not HAS_LAVIS, reason="transformers reads them")
@pytest.mark.parametrize("language", TYPES)
def test_tensors_are_read_one_at_a_time_and_let_go(language):
    read, alive, most = HubCheckpoint.__getitem__, weakref.WeakValueDictionary(), []

    def watched(checkpoint, name):
        alive[name] = tensor = read(checkpoint, name)
        most.append(len(alive))
        return tensor

    with patch.object(HubCheckpoint, "__getitem__", watched):
        load(language)
    assert len(most) > 50 and max(most) <= 3 and not alive  # the resized positions, the last tensor and this one


def test_a_pickled_checkpoint_and_another_image_size_load(tmp_path):
    shutil.copytree(HUB / "opt", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(HUB / "opt/model.safetensors"), tmp_path / "pytorch_model.bin")
    model = load("opt", tmp_path, image_size=112)
    assert model.backbone.fingerprint == load("opt").backbone.fingerprint
    assert model.encode_images(torch.randn(1, 3, 112, 112)).shape[1] == 65


def test_the_other_language_model_or_a_missing_shard_is_named(tmp_path):
    with pytest.raises(UserError, match=r"is BLIP-2 with opt, and this model\.arch needs BLIP-2 with t5"):
        load("t5", HUB / "opt")
    shutil.copytree(HUB / "t5", tmp_path, dirs_exist_ok=True)
    (shard := max(tmp_path.glob("model-*.safetensors"))).unlink()
    with pytest.raises(UserError, match=shard.name):
        load("t5", tmp_path)


@pytest.mark.parametrize(
    "name", ["query_tokens", "language_projection.bias", "decoder.embed_tokens.weight", "layers.1.fc1.weight"]
)
def test_a_missing_or_misshapen_tensor_is_refused(tmp_path, name):
    shutil.copytree(HUB / "opt", tmp_path, dirs_exist_ok=True)
    weights = load_file(HUB / "opt/model.safetensors")
    (key,) = (key for key in weights if key.endswith(name) and not key.startswith("vision"))
    for damaged in ({k: v for k, v in weights.items() if k != key}, weights | {key: torch.zeros(3)}):
        save_file(damaged, tmp_path / "model.safetensors", {"format": "pt"})
        with pytest.raises(UserError, match=f"does not fit this model: .*{name.rpartition('.')[2]}"):
            load("opt", tmp_path)


def test_an_untied_head_that_the_files_lack_is_refused(tmp_path):
    shutil.copytree(HUB / "t5", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["tie_word_embeddings"] = False  # as in the released Flan-T5
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"lacks .*lm_head\.weight"):
        load("t5", tmp_path)


@pytest.mark.parametrize("language", TYPES)
def test_loading_prints_nothing(language, capfd):
    load(language)
    assert capfd.readouterr() == ("", "")
