"""Our BLIP-2 against transformers' own `forward` and `generate`."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Blip2Config, Blip2ForConditionalGeneration

from lavis_cl.backbones.base import Decoding
from lavis_cl.backbones.transformers import blip2
from lavis_cl.errors import UserError
from tests.small_models import TINY_T5, build, defaults, settings_of

PROMPTS = [f"Question: {text} Short answer:" for text in ("why?", "what color is the thing at the top?", "how many?")]
ANSWERS = ["top left", "red", "2"]


@pytest.fixture(params=["small_blip2", "small_opt"])
def models(request):
    reference, section = request.getfixturevalue(request.param)
    return reference, build(section, adapter_placement="both").backbone


def prompt_ids(reference, backbone, prompt):
    return torch.tensor([[reference.config.image_token_index] * 4 + backbone.tokenizer(prompt).input_ids])


@torch.no_grad()
def test_logits_equal_transformers(models):
    reference, backbone = models
    pixels = torch.randn(3, 3, 32, 32)
    ours = backbone.decode(backbone.encode_prompts(backbone.encode_images(pixels), PROMPTS), ANSWERS)
    for row, real in enumerate(ours.mask.bool()):
        ids, targets = prompt_ids(reference, backbone, PROMPTS[row]), ours.targets[row, real][None]
        if backbone.LANGUAGE == "t5":
            theirs = reference(pixels[[row]], ids, labels=targets).logits[0]
        else:
            theirs = reference(pixels[[row]], torch.cat([ids, targets[:, :-1]], 1)).logits[0, -real.sum() :]
        torch.testing.assert_close(ours.logits[row, real], theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
@torch.no_grad()
def test_without_a_length_penalty_answers_equal_those_of_generate(models, beams):
    reference, backbone = models
    pixels, decoding, expected = torch.randn(6, 3, 32, 32), Decoding(beams, length_penalty=0, max_new_tokens=5), []
    for image, prompt in zip(pixels, PROMPTS * 2, strict=True):
        ids = prompt_ids(reference, backbone, prompt)
        written = reference.generate(image[None], ids, eos_token_id=backbone.end_token_id, **decoding.options())
        new = written[0, 1 if backbone.LANGUAGE == "t5" else ids.shape[1] :]
        expected.append(backbone.tokenizer.decode(new, skip_special_tokens=True).strip())
    assert (
        backbone.generate_texts(backbone.encode_prompts(backbone.encode_images(pixels), PROMPTS * 2), decoding)
        == expected
    )
    assert len(set(expected)) > 2


def test_stored_adapters_are_exported_under_the_names_of_transformers_layers(models):
    reference, backbone = models
    backbone.adapters.add("a")
    exported = {backbone.transformers_name(key).rsplit(".", 2)[0] for key in backbone.adapters.parameters("a")}
    assert exported == set(backbone.adapter_layers()) <= dict(reference.named_modules()).keys()


def test_an_option_that_the_search_lacks_is_refused(models):
    backbone = models[1]
    fused = backbone.encode_prompts(backbone.encode_images(torch.randn(3, 3, 32, 32)), PROMPTS)
    with pytest.raises(UserError, match="cannot decode with top_p"):
        backbone.generate_tokens(fused, max_new_tokens=2, top_p=0.5)


def test_a_misshapen_t5_tensor_is_refused(tmp_path):
    shutil.copytree(TINY_T5, tmp_path, dirs_exist_ok=True)
    damaged = load_file(TINY_T5 / "model.safetensors") | {"lm_head.weight": torch.zeros(3)}
    save_file(damaged, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"lm_head\.weight has shape \(3,\)"):
        build({"arch": "blip2_t5_cl", "model_type": "tiny"}, t5_model=str(tmp_path))


def test_full_size_names_and_shapes_equal_transformers():
    settings = settings_of({"arch": "blip2_t5_cl", "model_type": "random_flant5xl"}, t5_model=str(TINY_T5))
    with patch.object(blip2, "allocate"):
        ours = settings.backbone_class(settings.backbone)
    with torch.device("meta"):  # the defaults of the image encoder and the Q-Former are the released sizes
        t5 = json.loads((TINY_T5 / "config.json").read_text()) | settings.backbone.t5_config
        reference = Blip2ForConditionalGeneration(Blip2Config(text_config=t5))

    def shapes(model):
        return {name: tensor.shape for name, tensor in model.state_dict().items()}

    assert shapes(ours) == shapes(reference)
    assert round(sum(parameter.numel() for parameter in ours.parameters()) / 1e7) == 394
    assert sum(64 * sum(ours.layer_sizes(name)) for name in ours.adapter_layers()) == 9_437_184


def test_opt_loads_beside_files_in_lavis_s_layout(small_opt, tmp_path):
    reference, section = small_opt
    reference.language_model.save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{section['pretrained']}/{name}", tmp_path)
    projection = {"opt_proj.weight": torch.randn(32, 128), "opt_proj.bias": torch.randn(32)}
    save_file(load_file(TINY_T5.parent / "qformer.safetensors") | projection, tmp_path / "bridge.safetensors")
    tiny = defaults("blip2_t5_cl", "tiny")
    del tiny["t5_model"]
    files = {"opt_model": str(tmp_path), "pretrained": str(tmp_path / "bridge.safetensors")}
    backbone = build(dict(tiny) | {"arch": "blip2_opt_cl", "model_type": "pretrain_opt2.7b"}, **files).backbone
    as_lavis_holds_it = {name: value.half().float() for name, value in reference.language_model.state_dict().items()}
    torch.testing.assert_close(backbone.language.state_dict(), as_lavis_holds_it, atol=0, rtol=0)
    assert backbone.language_projection.weight.equal(projection["opt_proj.weight"])
    assert backbone.language.lm_head.weight is backbone.token_embeddings.weight
