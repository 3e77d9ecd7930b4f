"""Code written against version 0.1 keeps working, under the names that it had then."""

from unittest.mock import patch

import pytest
import torch

from lavis_cl import TrainedModel, UserError, backbones
from lavis_cl.methods import Experts, Method, Vanilla
from tests.small_models import Blip2T5Backbone, build
from tests.tiny_runs import ONE_TASK, TASKS, scored_pictures, train

TINY = {"arch": "blip2_t5_cl", "model_type": "tiny"}


@pytest.mark.parametrize("name", ["fuse", "fuse_questions", "search_tokens", "write"])
def test_an_override_of_a_released_name_is_called_and_reaches_its_parent(name):
    calls = []

    def override(self, *arguments, **keywords):
        calls.append(name)
        return getattr(Blip2T5Backbone, name)(self, *arguments, **keywords)

    mixin = type("Mixin", (), {name: override})
    model, pixels = build(TINY), torch.randn(1, 3, 64, 64)
    expected = model.answer(model.encode_images(pixels), ["why?"])
    for subclass in (type("Mine", (Blip2T5Backbone,), {name: override}), type("Mixed", (mixin, Blip2T5Backbone), {})):
        model.backbone.__class__ = type("Heir", (subclass,), {})
        assert model.answer(model.encode_images(pixels), ["why?"]) == expected
    assert calls == [name] * 2


def test_a_helper_that_has_the_new_name_of_an_override_is_refused():
    with pytest.raises(UserError, match="rename your own encode_prompts"):
        type("Mine", (Blip2T5Backbone,), {"fuse": lambda *_: None, "encode_prompts": lambda *_: None})


def test_released_names_and_keywords_can_be_called():
    backbone = build(TINY).backbone
    fused = backbone.fuse_questions(features=backbone.encode_images(torch.randn(1, 3, 64, 64)), questions=["why?"])
    found = backbone.search(fused=fused, decoding=backbones.Decoding(num_beams=1))
    assert isinstance(fused, backbones.Fused) and backbone.decode_tokens(
        fused=fused, targets=found.targets, mask=found.mask
    ).logits.equal(found.logits)


def test_a_method_s_lessons_are_its_task_sets(tmp_path):
    class Pairs(Vanilla):
        def lessons(self, tasks):
            return [[*tasks[:2]], *super().lessons(tasks[2:])]

    with patch.dict("lavis_cl.methods.registry.METHODS", pairs=Pairs):
        outcome = train(tmp_path, "model.method.name=pairs")
    assert [log["tasks"] for log in outcome["training"]] == [TASKS[:2], TASKS[2:]]


def test_the_hooks_for_experts_work_without_their_interface_being_named(tmp_path):
    class Routed(Vanilla):
        has_experts = True

        def answer_as(self, expert, features, questions):
            return ["2"] * len(questions)

        def confidences(self, questions):
            return [0.5 if unknown is None else 1 for unknown in super().confidences(questions)]

        def answer(self, features, questions):
            return self.answer_routed([0] * len(questions), features, questions)

    with patch.dict("lavis_cl.methods.registry.METHODS", routed=Routed):
        assert train(tmp_path / "run", *ONE_TASK, "model.method.name=routed")["experts"]["names"] == ["count"]
        reply = TrainedModel(tmp_path / "run").ask(next(scored_pictures(tmp_path).glob("*.png")), "how many?")
    assert (reply.answer, reply.expert, reply.confidence) == ("2", "count", 0.5)
    assert not issubclass(Vanilla, Experts) and Method.confidences(None, ["why?"]) == [None]


def test_a_method_s_report_replaces_no_figure_of_ours(tmp_path, caplog):
    with patch.object(Vanilla, "end_task", return_value={"steps": "many", "mine": [1]}):
        (log,) = train(tmp_path, *ONE_TASK)["training"]
    assert (log["steps"], log["method_steps"], log["mine"]) == (4, "many", [1]) and "'method_steps'" in caplog.text
