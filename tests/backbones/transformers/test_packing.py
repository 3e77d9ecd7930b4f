"""The work that a training batch takes. test_bare_images.py compares its gradients with the stock model's."""

from dataclasses import replace
from unittest.mock import patch

import host_work
import pytest
import torch
from speed_vlm_parts.counting import counting_activations

from lavis_cl.backbones.transformers.vlm import packing
from lavis_cl.backbones.transformers.vlm.small_llava import llava_parts, transformer, write_random
from tests.backbones.transformers.test_bare_images import adapted, taught
from tests.backbones.transformers.test_vlm import ANSWERS, QUESTIONS, ROWS, encode, pictures
from tests.small_models import build
from tests.small_vlms import FAMILIES


@pytest.mark.parametrize("family", [*FAMILIES, "internvl3", "llava_next", "llava_onevision", "mistral3"])
def test_an_image_is_read_once_with_no_padding_and_the_last_block_works_on_answers_alone(small_vlm, family):
    model = build(small_vlm(family), train_projector=False)
    backbone, features, tokens = model.backbone, encode(model, pictures()), []
    encoded = backbone.encode_questions(features[ROWS], QUESTIONS)
    for block in backbone.stock.get_decoder().layers:
        block.mlp.down_proj.register_forward_hook(lambda _, inputs, output: tokens.append(output.shape[:2].numel()))
    answers = int(backbone.decode(encoded, ANSWERS).mask.sum())
    images = [len(image["states"]) - 1 for image in features.images]
    texts = int(encoded.mask.sum()) - sum(images[row] for row in ROWS) + answers - len(ROWS)
    assert tokens == [sum(images) + texts, answers]


@pytest.mark.parametrize("on_images", [False, True])
def test_a_llava_made_of_parts_has_the_gradients_of_its_own_forward(small_vlm, on_images):
    settings = {"adapt_image_tokens": on_images, "train_projector": on_images}
    fast, stock = (adapted(small_vlm("assembled"), **settings) for _ in range(2))
    stock.backbone._take_stock_path()
    assert not fast.backbone.features_are_pixels

    def outcome(model):
        losses = taught(model).cross_entropy()
        return losses, torch.autograd.grad(losses.sum(), [*model.backbone.adapters.parameters("a").values()])

    torch.testing.assert_close(outcome(fast), outcome(stock), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("in_place", [False, True])
@torch.no_grad()
def test_an_image_that_a_method_changed_for_one_question_is_not_shared(small_vlm, in_place):
    model = build(small_vlm("llava"))
    backbone, features = model.backbone, encode(model, pictures()[:1])

    def loss(rows):
        encoded = backbone.encode_questions(features[[0] * rows], ["Why?"] * rows)
        encoded = encoded if in_place else replace(encoded, states=encoded.states.clone())
        encoded.states[-1, : encoded.visual_positions] += 1
        return backbone.decode(encoded, ["no"] * rows).cross_entropy()

    torch.testing.assert_close(loss(2)[1], loss(1)[0])
    assert not loss(2)[0].isclose(loss(2)[1])


def test_the_projector_gets_the_gradient_of_every_question(small_vlm):
    model = adapted(small_vlm("llava"), adapt_image_tokens=True, train_projector=True)
    backbone, features = model.backbone, encode(model, pictures())

    def loss(rows):
        with backbone.adapters.use("a"):
            encoded = backbone.encode_questions(features[[ROWS[row] for row in rows]], [QUESTIONS[row] for row in rows])
            return backbone.decode(encoded, [ANSWERS[row] for row in rows]).cross_entropy().sum()

    weights = list(backbone.adapters.copies.of("a").values())
    together, apart = (torch.autograd.grad(one, weights) for one in (loss(range(5)), sum(loss([r]) for r in range(5))))
    assert all(gradient.any() for gradient in apart)
    torch.testing.assert_close(together, apart, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("on_images, waits", [(True, 0), (False, 1)])
def test_a_loss_waits_for_the_device_only_to_recognise_images(small_vlm, on_images, waits):
    model = adapted(small_vlm("llava"), adapt_image_tokens=on_images)
    backbone, features, count = model.backbone, encode(model, pictures())[ROWS], host_work.Count()
    with host_work.counting(count), backbone.adapters.use("a"):
        backbone.decode(backbone.encode_questions(features, QUESTIONS), ANSWERS).cross_entropy().sum().backward()
    assert count.waits == waits


@pytest.mark.parametrize("on_images", [False, True])
def test_long_texts_with_one_image_or_none_need_no_more_memory_together_than_apart(small_vlm, on_images):
    model = adapted(small_vlm("idefics3"), adapt_image_tokens=on_images)
    backbone, features = model.backbone, encode(model, [pictures()[0], None])

    def measured(rows):
        kept = []
        with counting_activations(model, kept), backbone.adapters.use("a"):
            encoded = backbone.encode_questions(features[[row % 2 for row in rows]], ["z" * 300] * len(rows))
            return backbone.decode(encoded, [ANSWERS[row] for row in rows]).cross_entropy(), kept

    losses, (together,) = measured(range(5))
    alone = [measured([row]) for row in range(5)]
    torch.testing.assert_close(losses, torch.cat([loss for loss, _ in alone]), atol=1e-3, rtol=0)
    assert together < 1.3 * sum(kept for _, (kept,) in alone)


@torch.no_grad()
def test_short_texts_beside_a_long_image_share_a_row_and_do_not_see_each_other(tmp_path):
    vision = transformer(16, 32, 2, 2) | {"image_size": 192, "patch_size": 16}
    model = build(write_random(tmp_path, *llava_parts([*QUESTIONS, *ANSWERS], transformer(32, 64, 2, 2), vision)))
    backbone, features = model.backbone, encode(model, pictures())

    def losses(rows):
        encoded = backbone.encode_questions(features[[ROWS[row] for row in rows]], [QUESTIONS[row] for row in rows])
        return backbone.decode(encoded, [ANSWERS[row] for row in rows]).cross_entropy()

    with patch.object(packing, "AfterImages", wraps=packing.AfterImages) as layout:
        together = losses(range(5))
    assert layout.call_args.args[1].shape[0] == 3
    torch.testing.assert_close(together, torch.cat([losses([row]) for row in range(5)]), atol=1e-4, rtol=0)


def test_an_instruction_that_the_question_has_is_not_added_again_after_cleaning(small_vlm):
    backbone = build(small_vlm("llava"), instruction="Be brief.", question_cleaning="lowercase").backbone
    assert backbone.prompt("Why?\nBe brief.") == backbone.prompt("Why?") == "why?\nBe brief."
