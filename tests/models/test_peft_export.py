import json
from copy import deepcopy

import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file

from lavis_cl.cli import main
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.runners import commands
from lavis_cl.runners.config import ContinualConfig
from tests.backbones.test_hub import HUB
from tests.tiny_runs import PROJECT, adapter, options, tensors, train

ONE_TASK = ["datasets.scenes.task_order=[count]", "datasets.scenes.train_scenes=16", "datasets.scenes.test_scenes=1"]


def trained(section, folder):
    project = yaml.safe_load(PROJECT.read_text())
    project["model"] |= section | {"adapter_placement": "both"}
    config = ContinualConfig(project, options(folder, *ONE_TASK, "model.lora.scale=0.5"))
    commands.train(config)
    return config


def test_lavis_s_own_model_with_the_exported_adapter_is_the_expert(small_blip2, tmp_path):
    reference, section = small_blip2
    config = trained(section, tmp_path / "run")
    assert main(["export-adapter", str(tmp_path / "run"), "count", "--out", str(tmp_path / "peft")]) == 0
    model, pixels = config.model_class(config.model), torch.randn(1, 3, 32, 32)
    model.restore(Checkpoint.find(tmp_path / "run"))
    with model.method.using("vqa_0"):
        ours = model.backbone.decode(
            model.backbone.fuse(model.encode_images(pixels), ["why?"]), ["red"]
        ).cross_entropy()
    batch = {"image": pixels, "text_input": ["why?"], "text_output": ["red"]}
    torch.testing.assert_close(
        PeftModel.from_pretrained(deepcopy(reference), tmp_path / "peft")(batch)["loss"], ours[0]
    )
    assert not reference(batch)["loss"].isclose(ours[0], atol=0.01)


def test_the_names_of_transformers_are_those_in_its_checkpoint(tmp_path):
    trained(
        {"arch": "blip2_opt_cl", "model_type": "hf_opt2.7b", "pretrained": str(HUB / "opt"), "image_size": 28},
        tmp_path,
    )
    assert (
        main(["export-adapter", str(tmp_path), "count", "--names", "transformers", "--out", str(tmp_path / "peft")])
        == 0
    )
    layers = json.loads((tmp_path / "peft/adapter_config.json").read_text())["target_modules"]
    assert (
        len(layers) == 3 * 5 + 2 * 5
        and {f"{layer}.weight" for layer in layers} <= load_file(HUB / "opt/model.safetensors").keys()
    )


def test_the_writer_is_exported_on_request_and_nothing_is_overwritten(finished_run, tmp_path, capsys):
    command = ["export-adapter", str(finished_run), "location", "--writer", "--out", str(tmp_path)]
    assert main(command) == 0
    exported = load_file(tmp_path / "adapter_model.safetensors")
    assert all(
        exported[f"base_model.model.{k}"].equal(v) for k, v in adapter(tensors(finished_run, 3), "vqg_1").items()
    )
    assert main(command) == 1 and "exists already" in capsys.readouterr().err
    assert main([*command[:2], "locaton", *command[3:]]) == 1 and "did you mean 'location'" in capsys.readouterr().err


def test_without_a_name_it_is_the_adapter_that_the_method_answers_with(tmp_path, caplog):
    train(tmp_path, "model.method.name=cls_er", *ONE_TASK)
    assert main(["export-adapter", str(tmp_path), "--out", str(tmp_path / "a")]) == 0 and "alone" not in caplog.text
    exported = load_file(tmp_path / "a/adapter_model.safetensors")
    assert all(exported[f"base_model.model.{k}"].equal(v) for k, v in adapter(tensors(tmp_path, 1), "stable").items())
    assert main(["export-adapter", str(tmp_path), "vqa", "--out", str(tmp_path / "b")]) == 0
    assert "does not answer with 'vqa' alone" in caplog.text
