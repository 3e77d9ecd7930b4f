import pytest
import torch

from tests.small_models import build

QUESTIONS = ["why?", "what color is the thing at the top left?", "is there a circle?", "how many red squares?"]
PROMPTS = [f"Question: {question} Short answer:" for question in QUESTIONS]
ANSWERS = ["top left", "red", "no", "2"]


def test_logits_equal_lavis(small_opt):
    reference, section = small_opt
    model, pixels, seen = build(section), torch.randn(4, 3, 32, 32), []
    ours = model.backbone.decode(model.backbone.encode_questions(model.encode_images(pixels), QUESTIONS), ANSWERS)
    with reference.opt_model.lm_head.register_forward_hook(lambda _, __, output: seen.append(output[0])):
        for row, (logits, mask) in enumerate(zip(ours.logits, ours.mask.bool(), strict=True)):
            reference({"image": pixels[[row]], "text_input": [f"{PROMPTS[row]} {ANSWERS[row]}"]})
            torch.testing.assert_close(logits[mask], seen[row][-mask.sum() - 1 : -1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_answers_equal_those_that_lavis_gives_one_at_a_time(small_opt, beams):
    reference, section = small_opt
    model = build(section, decoding={"num_beams": beams, "length_penalty": 0, "max_new_tokens": 5})
    pixels, expected = torch.randn(4, 3, 32, 32), []
    for image, prompt in zip(pixels, PROMPTS, strict=True):
        samples = {"image": image[None], "prompt": prompt}
        expected += reference.generate(samples, num_beams=beams, max_length=5, length_penalty=0)
    assert [answer.text for answer in model.answer(model.encode_images(pixels), QUESTIONS)] == expected
    assert len(set(expected)) > 2
