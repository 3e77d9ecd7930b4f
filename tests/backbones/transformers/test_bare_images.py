"""model.adapt_image_tokens=false, against the stock model with LoRA added by hand."""

import json
import re
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from lavis_cl import TrainedModel
from lavis_cl.backbones.base import Decoding
from lavis_cl.backbones.transformers.vlm.chat import conversation
from lavis_cl.backbones.transformers.vlm.passes import Decoder
from lavis_cl.backbones.transformers.vlm.small_llava import llava_parts, transformer, write_random
from lavis_cl.cli import main
from lavis_cl.errors import UserError
from lavis_cl.experiments import driver
from lavis_cl.experiments.loading import load_config
from tests.backbones.transformers.test_vlm import ANSWERS, QUESTIONS, ROWS, VISION, encode, pictures, stock_of
from tests.small_models import build
from tests.small_vlms import STOCK_FAMILIES

SCALE = 2.0
GREEDY = Decoding(num_beams=1, max_new_tokens=6)


def adapted(section, dtype=torch.float32, **changes):
    lora = {"rank": 2, "scale": SCALE, "dropout": 0.0}
    model = build(section, dtype, instruction="", lora=lora, **{"adapt_image_tokens": False} | changes)
    model.backbone.adapters.add("a")
    model.backbone.adapters.train_only("a")
    torch.manual_seed(0)
    for weight in model.backbone.adapters.parameters("a").values():
        weight.data.normal_(std=0.2)
    return model


def taught(model, rows=ROWS):
    backbone = model.backbone
    with model.autocast(), backbone.adapters.use("a"):
        encoded = backbone.encode_questions(encode(model, pictures())[rows], QUESTIONS[: len(rows)])
        return backbone.decode(encoded, ANSWERS[: len(rows)])


@pytest.mark.parametrize("checkpointing, on_images", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("family", STOCK_FAMILIES)
def test_logits_and_gradients_are_those_of_lora_on_each_sample_alone(small_vlm, family, checkpointing, on_images):
    model = adapted(small_vlm(family), gradient_checkpointing=checkpointing, adapt_image_tokens=on_images)
    stock, processor = stock_of(small_vlm(family)["pretrained"])
    factors, first = model.backbone.adapters.factors("a"), 0
    for name, (a, b) in factors.items():

        def add_lora(layer, inputs, output, a=a, b=b):
            is_text = torch.arange(output.shape[1])[:, None] >= (0 if on_images else first)
            return output + is_text * SCALE * (inputs[0] @ a.T @ b.T)

        stock.get_submodule(name.removeprefix("stock.")).register_forward_hook(add_lora)
    ours, features, losses = taught(model), encode(model, pictures()), []
    for row, (image, question, answer) in enumerate(zip(ROWS, QUESTIONS, ANSWERS, strict=True)):
        turns, options = conversation(pictures()[image], question), {"tokenize": True, "return_dict": True}
        start = len(processor.apply_chat_template(turns, add_generation_prompt=True, **options)["input_ids"][0])
        reply = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
        whole = processor.apply_chat_template([*turns, reply], return_tensors="pt", **options)
        first, length = len(features.images[image]["states"]) - 1, ours.mask[row].sum()
        assert whole["input_ids"][0, first] == model.backbone.image_end_id
        logits = stock(**whole).logits[0, start - 1 : start - 1 + length]
        torch.testing.assert_close(ours.logits[row, :length], logits, atol=1e-3, rtol=0)
        losses.append(F.cross_entropy(logits, ours.targets[row, :length]))
    weights = [weight for pair in factors.values() for weight in pair]
    wanted = torch.autograd.grad(sum(losses), weights)
    ours.cross_entropy().sum().backward()
    assert all(gradient.any() for gradient in wanted)
    torch.testing.assert_close([weight.grad for weight in weights], list(wanted), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", STOCK_FAMILIES)
@torch.no_grad()
def test_generation_writes_what_teacher_forcing_predicts_while_rows_end(small_vlm, family):
    model = adapted(small_vlm(family))
    backbone = model.backbone
    with backbone.adapters.use("a"):
        encoded = backbone.encode_questions(encode(model, pictures())[ROWS], QUESTIONS)
        backbone.end_token_id = int(backbone.generate_logits(encoded, GREEDY).targets[1, 1])
        backbone.end_token_ids = [backbone.end_token_id]
        with patch.object(Decoder, "select", autospec=True, side_effect=Decoder.select) as dropping:
            written = backbone.generate_logits(encoded, GREEDY)
    assert dropping.called
    assert len(set(written.mask.sum(1).tolist())) > 1
    assert written.logits.argmax(2)[written.mask == 1].equal(written.targets[written.mask == 1])


@pytest.mark.parametrize("family", STOCK_FAMILIES)
@torch.no_grad()
def test_without_adapters_it_is_the_usual_model(small_vlm, family):
    found = []
    for model in (build(small_vlm(family), adapt_image_tokens=value) for value in (True, False)):
        backbone, features = model.backbone, encode(model, [*pictures()[:2], None])[ROWS]
        encoded = backbone.encode_questions(features, QUESTIONS)
        beams = backbone.generate_tokens(encoded, num_beams=3, max_new_tokens=4)
        extended = backbone.decode(backbone.extend(encoded, torch.ones(5, backbone.width)), ANSWERS)
        found.append([vars(backbone.summarize(encoded)), beams, extended.cross_entropy()])
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@torch.no_grad()
def test_parallel_adapters_see_the_rows_and_leave_the_image_alone(small_vlm):
    model = adapted(small_vlm("idefics3"))
    wanted, rows = taught(model), set()

    def branch(a, b):
        return lambda states: rows.add(len(states)) or SCALE * states @ a.T @ b.T

    branches = {(name, name): branch(*pair) for name, pair in model.backbone.adapters.factors("a").items()}
    other = build(small_vlm("idefics3"), instruction="", adapt_image_tokens=False)
    with other.backbone.parallel_adapters(branches):
        found = other.backbone.decode(
            other.backbone.encode_questions(encode(other, pictures())[ROWS], QUESTIONS), ANSWERS
        )
    torch.testing.assert_close(found.cross_entropy(), wanted.cross_entropy())
    assert rows == {len(ROWS)}


@torch.no_grad()
def test_parallel_adapters_still_see_the_rows_that_have_ended(small_vlm):
    model, rows = adapted(small_vlm("idefics3")), set()
    backbone, layer = model.backbone, model.backbone.adapter_layers()[0]
    encoded = backbone.encode_questions(encode(model, pictures())[ROWS], QUESTIONS)

    def branch(states):
        rows.add(len(states))
        return states.new_zeros(())

    with backbone.adapters.use("a"):
        backbone.end_token_id = int(backbone.generate_logits(encoded, GREEDY).targets[1, 1])
        backbone.end_token_ids = [backbone.end_token_id]
        with backbone.parallel_adapters({(layer, layer): branch}):
            written = backbone.generate_logits(encoded, GREEDY)
    assert len(set(written.mask.sum(1).tolist())) > 1 and rows == {len(ROWS)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_an_image_is_read_once_if_there_is_room_and_the_room_changes_no_bit(small_vlm, dtype):
    def passes(gb):
        model, calls = adapted(small_vlm("llava"), dtype, image_memory_gb=gb), []
        model.backbone.stock.get_decoder().register_forward_hook(lambda *_: calls.append(1))
        taught(model, [0, 1])
        logits, kept = taught(model).logits, model.backbone._path._bare_images._kept.values()
        assert sum(image.nbytes for image in kept) <= gb * 10**9
        return logits, len(calls) - 2

    (ample, few), (none, many) = passes(1), passes(0)
    assert ample.equal(none) and (few, many) == (3, 5)


@torch.no_grad()
def test_bf16_agrees_with_fp32(small_vlm):
    wide, narrow = (taught(adapted(small_vlm("idefics3"), dtype)).logits for dtype in (torch.float32, torch.bfloat16))
    assert (wide - narrow).norm() < 0.1 * wide.norm()


def test_a_trained_projector_is_refused_and_a_window_takes_the_stock_path(small_vlm, tmp_path):
    with pytest.raises(UserError, match=r"needs model\.adapt_image_tokens=true"):
        adapted(small_vlm("llava"), train_projector=True)
    language = transformer(32, 64, 2, 2) | {"model_type": "mistral", "sliding_window": 24, "num_key_value_heads": 1}
    assert adapted(write_random(tmp_path, *llava_parts([], language, VISION))).backbone.features_are_pixels


@pytest.mark.slow
@pytest.mark.parametrize("family", [*STOCK_FAMILIES, "paligemma"])
def test_stock_peft_gives_the_logits_of_ask_and_merging_is_refused(small_vlm, family, tmp_path, monkeypatch, capsys):
    for split, color in (("train", "red"), ("test", "blue")):
        Image.new("RGB", (40, 32), color).save(tmp_path / f"{split}.png")
        row = {"image": f"{split}.png", "question": "What color is it?", "answer": color, "task": "color"}
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(row))
    model = {"adapt_image_tokens": False, "method": {"name": "vanilla"}, "decoding": {"max_new_tokens": 3}}
    run = {"output_dir": str(tmp_path / "run"), "device": "cpu", "max_epoch": 2, "init_lr": 0.02}
    data = {"custom": {"root": str(tmp_path)}}
    driver.train(load_config({"model": small_vlm(family) | model, "datasets": data, "run": run}))
    export = ["export-adapter", str(tmp_path / "run"), "--out", str(tmp_path / "out")]
    assert main([*export, "--merge"]) != 0 and "would act on the image too" in capsys.readouterr().err
    assert main(export) == 0
    monkeypatch.chdir(tmp_path / "out")
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.S)[1], code := {})
    ours, logits = TrainedModel(tmp_path / "run"), ([], [])
    for seen, stock in zip(logits, (code["model"], ours._model.backbone.stock), strict=True):
        head = stock.get_output_embeddings()
        head.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out.flatten(0, -2)[-1]))
    assert code["answer"](pictures()[0], "Why?") == ours.ask(pictures()[0], "Why?").answer
    torch.testing.assert_close(logits[0], logits[1][: len(logits[0])], atol=1e-3, rtol=0)
