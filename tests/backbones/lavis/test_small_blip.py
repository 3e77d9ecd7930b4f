import torch

from lavis_cl.backbones.lavis.small_blip import write_small_blip
from tests.small_models import build


def test_it_loads_and_repeats_a_question_s_first_word(tmp_path):
    model = build(write_small_blip(tmp_path / "blip", ["how many?", "what color?"]))
    answers = model.answer(model.encode_images(torch.randn(2, 3, 32, 32)), ["how many?", "what color?"])
    assert [answer.text for answer in answers] == ["how", "what"]
