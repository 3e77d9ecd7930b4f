import json
import shutil

import pytest
from safetensors.torch import save_file

from lavis_cl.errors import UserError
from lavis_cl.runners import commands
from tests.tiny_runs import config, same, tensors


@pytest.fixture
def checkpoint(finished_run, tmp_path):
    return shutil.copytree(finished_run / "checkpoints/task_03", tmp_path / "copy")


def load(folder, *options):
    settings = config(folder, *options)
    model = settings.model_class(settings.model)
    model.load_checkpoint(folder)
    return model


def edit(checkpoint, **changes):
    path = checkpoint / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_holds_every_expert_and_the_router_and_no_backbone_weight(finished_run, checkpoint):
    stored = tensors(finished_run, 3)
    assert {path.name for path in checkpoint.iterdir()} == {"checkpoint.json", "tensors.safetensors"}
    assert all(".lora_" in key or key.startswith("method/router.") for key in stored)
    assert same(load(checkpoint).learned_tensors(), stored)


def test_a_missing_tensor_is_named(finished_run, checkpoint):
    stored = tensors(finished_run, 3)
    key = next(key for key in stored if "vqa_0" in key)
    del stored[key]
    save_file(stored, checkpoint / "tensors.safetensors")
    with pytest.raises(UserError, match=key):
        load(checkpoint)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format_version": 99}, "upgrade lavis-cl"), ({"backbone_fingerprint": "0"}, "other backbone weights")],
)
def test_a_newer_format_or_another_backbone_is_refused(checkpoint, changes, message):
    edit(checkpoint, **changes)
    with pytest.raises(UserError, match=message):
        load(checkpoint)


def test_a_setting_that_would_change_the_tensors_meaning_is_refused(checkpoint):
    with pytest.raises(UserError, match=r"model\.lora\.scale was 1\.0, is now 0\.5"):
        commands.evaluate(config(checkpoint, f"model.checkpoint={checkpoint}", "model.lora.scale=0.5"))
