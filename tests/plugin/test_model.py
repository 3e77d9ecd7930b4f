import inspect
import itertools

import pytest
import torch
from lavis.common.registry import registry
from lavis.models import load_model, load_model_and_preprocess, model_zoo
from lavis.models.blip2_models.blip2_t5 import Blip2T5
from PIL import Image

from lavis_cl.errors import UserError
from tests.small_models import settings_of
from tests.tiny_runs import TASKS, predictions, scored_pictures, train


def samples(lines, folder):
    _, images, texts = load_model_and_preprocess("blip2_t5_cl", "tiny", is_eval=True)
    pixels = torch.stack([images["eval"](Image.open(folder / line["image"])) for line in lines])
    return {"image": pixels, "text_input": [texts["eval"](line["question"]) for line in lines]}


def test_load_model_takes_the_method_and_its_tasks_from_the_checkpoint(finished_run, tmp_path):
    model = load_model("blip2_t5_cl", "tiny", is_eval=True, checkpoint=str(finished_run))
    lines = predictions(finished_run, "task_03")
    batch = samples(lines, scored_pictures(tmp_path))
    assert model.method.tasks == TASKS and model.predict_answers(batch) == [line["prediction"] for line in lines]

    train(tmp_path / "run", "model.method.name=vanilla", "model.lora.rank=2", "datasets.scenes.task_order=[count]")
    model.load_checkpoint(tmp_path / "run")
    lines = predictions(tmp_path / "run", "task_01")
    assert model.predict_answers(samples(lines, tmp_path)) == [line["prediction"] for line in lines]


def test_the_signature_is_lavis_s_and_the_zoo_lists_the_models():
    model = load_model("blip2_t5_cl", "tiny")
    assert list(inspect.signature(type(model).predict_answers).parameters) == list(
        inspect.signature(Blip2T5.predict_answers).parameters
    )
    assert "tiny" in dict(model_zoo)["blip2_t5_cl"] and "blip2_opt_cl" in str(model_zoo)
    batch = {"image": torch.zeros(1, 3, 64, 64), "text_input": "why?"}
    assert model.predict_answers(batch, prompt="Question: {} Short answer:") == model.predict_answers(batch)
    for given, message in (
        ({"samples": batch | {"image": torch.zeros(1, 3, 224, 224)}}, "image_size must be 64"),
        ({"samples": batch, "prompt": "Q: {}"}, "leave the prompt out"),
        ({"samples": batch, "inference_method": "rank"}, "needs a list of answers"),
    ):
        with pytest.raises(UserError, match=message):
            model.predict_answers(**given)


@pytest.mark.parametrize("shortlist", [3, 12])
def test_ranking_equals_that_of_lavis_s_blip(small_blip, shortlist):
    reference, section = small_blip
    choices = [first + rest for first, rest in zip("abcdefghijkl", itertools.cycle(["", "x"]))]
    batch = {"image": torch.randn(8, 3, 32, 32), "text_input": [f"is it {word}?" for word in choices[:8]]}
    given = {"inference_method": "rank", "answer_list": choices, "num_ans_candidates": shortlist}
    ours = registry.get_model_class(section["arch"])(settings_of(section))
    assert ours.predict_answers(batch, **given) == reference.predict_answers(dict(batch), **given)
