"""The shortcuts that share work change nothing beyond rounding, and do save the work."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lavis_cl.backbones.base import AdapterBatch, Backbone, Decoding
from lavis_cl.backbones.sharing import RememberingLinear, beams_share_source
from lavis_cl.stack import HAS_LAVIS
from tests.small_models import build

pytestmark = pytest.mark.slow

QUESTIONS = ["Why?", "What color is the thing at the top left of it all?", "Is there a circle?", "How many?"]


@pytest.fixture(params=["small_blip2", "small_opt", *(["small_blip"] if HAS_LAVIS else [])])
def backbone(request):
    backbone = build(request.getfixturevalue(request.param)[1]).backbone
    for name in ("a", "b"):
        backbone.adapters.add(name)
        for parameter in backbone.adapters.parameters(name).values():
            parameter.data.normal_(std=0.3)
    return backbone


@pytest.fixture
def features(backbone):
    return backbone.encode_images(torch.randn(4, 3, 32, 32))


def test_remembered_projections_give_the_same_texts_and_gradients(backbone, features):
    def work():
        backbone.adapters.train_only("b")
        written = []
        for name, images in (("a", features), ("b", features), ("b", features.flip(0))):
            with backbone.adapters.use(name), torch.no_grad():
                written += backbone.generate(backbone.encode_questions(images, QUESTIONS), Decoding(num_beams=3))
        with backbone.adapters.use("b"):
            loss = backbone.decode(backbone.encode_questions(images, QUESTIONS), QUESTIONS).cross_entropy().sum()
        return written, torch.autograd.grad(loss, list(backbone.adapters.parameters("b").values()))

    written, gradients = work()
    with patch.object(RememberingLinear, "forward", nn.Linear.forward):
        wanted, wanted_gradients = work()
    assert written == wanted and all(map(torch.equal, gradients, wanted_gradients))


@torch.no_grad()
def test_a_source_is_projected_once_for_all_beams_steps_and_confidences(backbone, features):
    layers = [layer for layer in backbone.modules() if isinstance(layer, RememberingLinear)]
    with patch.object(F, "linear", wraps=F.linear) as linear:
        backbone.generate(backbone.encode_questions(features, QUESTIONS), Decoding(num_beams=5))
    for layer in layers:
        assert [len(call.args[0]) for call in linear.call_args_list if call.args[1] is layer.weight] == [4]
    assert len(layers) >= (2 if hasattr(backbone, "LANGUAGE") else 6)


def test_a_source_that_was_changed_in_place_is_projected_again():
    layer, source = RememberingLinear(3, 2).requires_grad_(False), torch.randn(4, 3)
    assert layer(source) is layer(source)
    source += 1
    assert layer(source).equal(F.linear(source, layer.weight, layer.bias))


class Attention(nn.Module):
    def forward(self, states, source):
        return ((states @ source.mT).softmax(-1) @ source,)


@given(*[st.integers(1, 4)] * 3)
def test_sharing_a_source_equals_copying_it_for_each_beam(samples, beams, positions):
    attention, states, source = Attention(), torch.randn(samples * beams, positions, 3), torch.randn(samples, 5, 3)
    with beams_share_source([attention], beams):
        shared = attention(states, source)
    torch.testing.assert_close(shared, attention(states, source.repeat_interleave(beams, dim=0)))


@pytest.mark.parametrize("beams", [1, 5])
def test_writing_without_confidences_gives_the_same_texts(backbone, features, beams):
    fused, decoding = backbone.encode_questions(features, QUESTIONS), Decoding(num_beams=beams)
    assert backbone.generate_texts(fused, decoding) == [
        generation.text for generation in backbone.generate(fused, decoding)
    ]


def test_exercises_decoded_together_have_the_losses_and_gradients_of_separate_ones(backbone, features):
    backbone.adapters.train_only("a", "b")
    exercises = [
        AdapterBatch("a", features, QUESTIONS, [*"1234"]),
        AdapterBatch("b", features[:2], ["x", "y"], QUESTIONS[:2]),
    ]

    def work(found):
        losses = torch.cat([logits.cross_entropy() for logits in found])
        return losses, torch.autograd.grad(losses.sum(), [p for p in backbone.parameters() if p.requires_grad])

    together, apart = work(backbone.decode_each(exercises)), work(Backbone.decode_each(backbone, exercises))
    torch.testing.assert_close(together, apart, atol=1e-4, rtol=1e-3)
