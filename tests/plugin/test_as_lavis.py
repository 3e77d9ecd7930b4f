"""What we have written for ourselves, so that it works without LAVIS, gives what LAVIS gives."""

from collections import ChainMap
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lavis.common.vqa_tools.vqa_eval import VQAEval
from lavis.processors.blip_processors import BlipImageEvalProcessor
from PIL import Image

from lavis_cl.datasets.processors import Resize
from lavis_cl.metrics import normalization
from lavis_cl.runners import schedules
from tests.runners.test_steps import rates

RULES = VQAEval()
PIECES = [*RULES.punct, *RULES.articles, *RULES.manualMap, *" .'\t19xÉ", "Dont", "." * 33]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text())
def test_both_steps_of_normalising(text):
    assert normalization.without_punctuation(text) == RULES.processPunctuation(text)
    assert normalization.with_plain_words(text) == RULES.processDigitArticle(text)


def test_every_contraction():
    words = " ".join([*RULES.contractions, *RULES.contractions.values(), *normalization._SPELLINGS])
    assert normalization.with_plain_words(words) == RULES.processDigitArticle(words)


@pytest.mark.parametrize("name", ["linear_warmup_cosine_lr", "linear_warmup_step_lr"])
@given(st.integers(1, 5), st.integers(0, 9), st.floats(0, 1), st.floats(0, 1))
def test_the_learning_rates(name, epochs, warmup, low, decay):
    settings = {"max_epoch": epochs, "warmup_steps": warmup, "max_warmup_fraction": 0.5, "lr_sched": name}
    settings |= {"min_lr": low, "warmup_lr": low / 2, "lr_decay_rate": decay}
    theirs = rates(4, **settings)
    with patch.object(schedules, "SCHEDULERS", ChainMap(schedules.SCHEDULERS.maps[-1])):
        assert rates(4, **settings) == theirs
    assert schedules.SCHEDULERS[name].__module__ == "lavis.common.optims"


@pytest.mark.parametrize("statistics", [{}, {"mean": [0.1, 0.2, 0.3], "std": [1, 2, 3]}])
def test_the_resized_pixels(statistics):
    photo = Image.fromarray(torch.randint(256, (50, 70, 3), dtype=torch.uint8).numpy())
    assert Resize(32, **statistics)(photo).equal(BlipImageEvalProcessor(32, **statistics)(photo))
