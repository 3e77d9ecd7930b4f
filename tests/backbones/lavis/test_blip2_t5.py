from unittest.mock import patch

import pytest
import torch
from accelerate import init_empty_weights
from lavis.models import eva_vit
from lavis.models.blip2_models import blip2_t5 as lavis_blip2_t5

from lavis_cl.backbones.adapters import Adapters
from lavis_cl.backbones.lavis import blip2, blip2_t5
from tests.lavis_models import blip2_without_downloads
from tests.small_models import TINY_T5, build, defaults, settings_of

QUESTIONS = ["why?", "what color is the thing at the top left?", "is there a circle?", "how many red squares?"]
PROMPTS = [f"Question: {question} Short answer:" for question in QUESTIONS]
ANSWERS = ["top left", "red", "no", "2"]
FLAN_T5_XL = {
    "vocab_size": 32128,
    "d_model": 2048,
    "d_kv": 64,
    "d_ff": 5120,
    "num_heads": 32,
    "num_layers": 24,
    "num_decoder_layers": 24,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
}


def test_logits_and_loss_equal_lavis(small_blip2):
    reference, section = small_blip2
    model, pixels, seen = build(section), torch.randn(4, 3, 32, 32), []
    with reference.t5_model.lm_head.register_forward_hook(lambda _, __, output: seen.append(output)):
        expected_loss = reference({"image": pixels, "text_input": PROMPTS, "text_output": ANSWERS})["loss"]
    ours = model.backbone.decode(model.backbone.encode_questions(model.encode_images(pixels), QUESTIONS), ANSWERS)
    torch.testing.assert_close(ours.logits[ours.mask.bool()], seen[0][ours.mask.bool()])
    lengths = ours.mask.sum(1)  # LAVIS averages over all tokens, and we over each sample's first
    torch.testing.assert_close((ours.cross_entropy() * lengths).sum() / lengths.sum(), expected_loss)


@pytest.mark.parametrize("beams", [1, 3, 5])
def test_answers_equal_lavis(small_blip2, beams):
    reference, section = small_blip2
    model, pixels = build(section, decoding={"num_beams": beams}), torch.randn(12, 3, 32, 32)
    samples = {"image": pixels, "text_input": QUESTIONS * 3}
    expected = reference.predict_answers(samples, num_beams=beams, prompt="Question: {} Short answer:")
    assert [a.text for a in model.answer(model.encode_images(pixels), QUESTIONS * 3)] == [e.strip() for e in expected]
    assert len(set(expected)) > 2


@pytest.mark.parametrize("model_type", ["pretrain_flant5xl", "random_flant5xl"])
def test_full_size_names_and_shapes_equal_lavis(model_type, tmp_path):
    torch.save({}, tmp_path / "empty.pth")
    t5_class = lavis_blip2_t5.T5ForConditionalGeneration
    with (
        init_empty_weights(),
        blip2_without_downloads(),
        patch.object(eva_vit, "download_cached_file", lambda *_, **__: tmp_path / "empty.pth"),
        patch.object(t5_class, "from_pretrained", lambda *_, **__: t5_class(lavis_blip2_t5.T5Config(**FLAN_T5_XL))),
    ):
        reference = lavis_blip2_t5.Blip2T5(t5_model=str(TINY_T5))

    section = defaults("blip2_t5_cl", model_type)
    offline = {"random_weights": True, "t5_model": str(TINY_T5), "t5_config": section.get("t5_config", FLAN_T5_XL)}
    with patch.object(blip2, "allocate"):
        ours = blip2_t5.Blip2T5Backbone(settings_of(section, **offline).backbone)

    def shapes(model):
        return {name: tensor.shape for name, tensor in model.state_dict().items()}

    assert shapes(ours) == shapes(reference)
    assert ours.visual_encoder.blocks[0].attn.num_heads == reference.visual_encoder.blocks[0].attn.num_heads
    adapters = Adapters(ours, ours.adapter_layers(), ours.settings.lora)
    adapters.add("vqa")
    assert sum(parameter.numel() for parameter in adapters.parameters("vqa").values()) == 9_437_184
