import shutil
from unittest.mock import patch

import pytest
import torch
from accelerate import init_empty_weights
from lavis.models import eva_vit
from lavis.models.blip2_models import blip2_t5 as lavis_blip2_t5
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file

from lavis_cl.backbones import blip2, blip2_t5
from lavis_cl.backbones.adapters import Adapters
from lavis_cl.backbones.base import Decoding, Exercise
from lavis_cl.errors import UserError
from lavis_cl.models.registry import MODELS
from tests.lavis_models import TINY_T5, blip2_without_downloads, build
from tests.tiny_runs import adapter, tensors, train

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
    ours = model.backbone.decode(model.backbone.fuse_questions(model.encode_images(pixels), QUESTIONS), ANSWERS)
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


def test_confidence_is_the_mean_log_probability_of_the_generated_tokens(small_blip2):
    backbone = build(small_blip2[1]).backbone
    fused = backbone.fuse(backbone.encode_images(torch.randn(12, 3, 32, 32)), PROMPTS * 3)
    generations = backbone.generate(fused, Decoding(num_beams=1))
    assert {generation.ended for generation in generations} == {True, False}
    for row, generation in enumerate(generations):
        states, ids, log_probs = (fused.states[[row]],), [0], []
        while len(log_probs) < 10 and ids[-1] != backbone.end_token_id:
            output = backbone.t5_model(None, fused.mask[[row]], torch.tensor([ids]), encoder_outputs=states)
            best = output.logits[0, -1].log_softmax(0).max(0)
            ids.append(best.indices.item())
            log_probs.append(best.values.item())
        assert generation.log_prob == pytest.approx(sum(log_probs) / len(log_probs), abs=1e-4)
        assert generation.ended == (ids[-1] == backbone.end_token_id)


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

    section = OmegaConf.load(MODELS["blip2_t5_cl"].default_config_path(model_type)).model
    offline = {"random_weights": True, "t5_model": str(TINY_T5), "t5_config": section.get("t5_config", FLAN_T5_XL)}
    with patch.object(blip2, "_allocate"):
        ours = blip2_t5.Blip2T5Backbone(MODELS["blip2_t5_cl"].parse_config(OmegaConf.merge(section, offline)).backbone)

    def shapes(model):
        return {name: tensor.shape for name, tensor in model.state_dict().items()}

    assert shapes(ours) == shapes(reference)
    assert ours.visual_encoder.blocks[0].attn.num_heads == reference.visual_encoder.blocks[0].attn.num_heads
    adapters = Adapters(ours, ours.adapter_layers(), ours.settings.lora)
    adapters.add("vqa")
    assert sum(parameter.numel() for parameter in adapters.parameters("vqa").values()) == 9_437_184


@pytest.mark.parametrize("name", ["lm_head.weight", "shared.weight", "encoder.block.1.layer.0.SelfAttention.q.weight"])
def test_a_missing_t5_tensor_is_refused(tmp_path, name):
    shutil.copytree(TINY_T5, tmp_path, dirs_exist_ok=True)
    kept = {k: v for k, v in load_file(TINY_T5 / "model.safetensors").items() if k != name and "embed_tokens" not in k}
    save_file(kept, tmp_path / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(UserError, match=f"lacks {name}"):
        build({"arch": "blip2_t5_cl", "model_type": "tiny"}, t5_model=str(tmp_path))


@pytest.mark.full_size
def test_full_size_takes_a_step_and_answers(tmp_path):
    results = train(
        tmp_path,
        "model.model_type=random_flant5xl",
        f"model.t5_model={TINY_T5}",
        "model.decoding.max_new_tokens=3",
        "datasets.scenes.task_order=[color]",
        "datasets.scenes.train_scenes=1",
        "datasets.scenes.test_scenes=1",
        "run.device=auto",
        "run.precision=auto",
        "run.shuffled_control=false",
    )
    assert results["complete"] and results["sample_counts"]["test"] == {"color": 1}
    assert results["training"][0]["trainable_parameters"] == 2 * 9_437_184
    for name in ("vqa_0", "vqg_0"):
        assert all(value.any() for key, value in adapter(tensors(tmp_path, 1), name).items() if "lora_B" in key)


@pytest.mark.parametrize(
    ("placement", "parts"),
    [("qformer", {"Qformer"}), ("language_model", {"t5_model"}), ("both", {"Qformer", "t5_model"})],
)
def test_every_placed_adapter_learns_and_acts_in_generation_as_in_training(small_blip2, placement, parts):
    backbone = build(small_blip2[1], adapter_placement=placement, lora={"dropout": 0}).backbone
    backbone.adapters.add("a")
    backbone.adapters.train_only("a")
    parameters = backbone.adapters.parameters("a")
    assert {key.partition(".")[0] for key in parameters} == parts
    for parameter in parameters.values():
        parameter.data.normal_(std=0.2)
    features = backbone.encode_images(torch.randn(4, 3, 32, 32))
    backbone.decode_each([Exercise("a", features, PROMPTS, ANSWERS)])[0].cross_entropy().sum().backward()
    assert all(parameter.grad.any() for parameter in parameters.values())
    with backbone.adapters.use("a"):
        found = backbone.search(backbone.fuse(features, PROMPTS), Decoding(num_beams=1))
    assert found.logits.argmax(2)[found.mask.bool()].equal(found.targets[found.mask.bool()])
