import pytest
import torch
from lavis.processors.blip_processors import BlipImageEvalProcessor
from PIL import Image
from safetensors.torch import save_file
from transformers import BlipVisionConfig, BlipVisionModel

from lavis_cl.backbones.lavis.blip_vqa import _read
from tests.small_models import build, randomize

pytestmark = pytest.mark.slow

QUESTIONS = ["why?", "what color is the thing at the top?", "is there a circle?"]
ANSWERS = ["top left", "red", "no"]


def test_logits_equal_lavis(small_blip):
    reference, section = small_blip
    model, pixels = build(section), torch.randn(3, 3, 32, 32)
    samples = {"image": pixels, "text_input": QUESTIONS, "answer": ANSWERS, "weight": 1, "n_answers": [1, 1, 1]}
    expected = reference(samples).intermediate_output
    ours = model.backbone.decode(model.backbone.encode_questions(model.encode_images(pixels), QUESTIONS), ANSWERS)
    real = ours.mask.bool()
    torch.testing.assert_close(ours.logits[real], expected.decoder_output.logits[:, :-1][real])
    assert ours.targets[real].equal(expected.decoder_labels[:, 1:][real])


@pytest.mark.parametrize("beams", [1, 3])
def test_batched_answers_equal_those_lavis_gives_one_at_a_time(small_blip, beams):
    reference, section = small_blip
    model, pixels = build(section, decoding={"num_beams": beams}), torch.randn(6, 3, 32, 32)
    expected = [  # LAVIS counts the start token in max_len
        reference.predict_answers({"image": image[None], "text_input": [question]}, beams, "generate", max_len=11)[0]
        for image, question in zip(pixels, QUESTIONS * 2, strict=True)
    ]
    ours = [answer.text for answer in model.answer(model.encode_images(pixels), QUESTIONS * 2)]
    # LAVIS's slow tokenizer leaves a leading "##" and its spacing as they are.
    assert [text.replace(" ", "") for text in ours] == [text.replace(" ", "") for text in expected]
    assert len(set(expected)) > 1


def test_a_hugging_face_folder_loads_and_sees_as_transformers_does(small_blip, tmp_path):
    reference, section = small_blip
    sizes = {"hidden_size": 24, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = BlipVisionModel(BlipVisionConfig(**sizes, image_size=32, patch_size=16, layer_norm_eps=1e-6)).eval()
    randomize(vision)
    weights = {key: value.clone() for key, value in reference.state_dict().items() if key.startswith("text_")}
    del weights["text_decoder.cls.predictions.decoder.bias"]  # tied, and so left out of the released file
    save_file(
        weights | {f"vision_model.{k}": v for k, v in vision.state_dict().items()}, tmp_path / "model.safetensors"
    )
    pixels = torch.randn(2, 3, 32, 32)
    model = build(section, pretrained=str(tmp_path))
    assert _read(str(tmp_path)).keys() <= model.backbone.state_dict().keys()  # none is left over
    ours = model.encode_images(pixels)
    torch.testing.assert_close(ours, vision(pixels).last_hidden_state, atol=1e-3, rtol=1e-3)


def test_position_embeddings_follow_the_image_size(small_blip):
    assert build(small_blip[1], image_size=64).encode_images(torch.randn(1, 3, 64, 64)).shape == (1, 17, 24)


@pytest.mark.download
def test_the_released_weights_name_colours():
    model = build({"arch": "blip_vqa_cl", "model_type": "vqav2", "image_size": 224})
    pixels = torch.stack([BlipImageEvalProcessor(224)(Image.new("RGB", (99, 99), c)) for c in ("red", "green")])
    answers = model.answer(model.encode_images(pixels), ["What color is this?"] * 2)
    assert [answer.text for answer in answers] == ["red", "green"]
