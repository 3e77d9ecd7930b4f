"""Further families, on whichever path they take, against the stock model and processor."""

import functools
import logging
import re
import shutil
from unittest.mock import Mock

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, normalizers

from lavis_cl.backbones.base import Decoding
from lavis_cl.backbones.transformers.vlm.chat import Chat, conversation
from lavis_cl.backbones.transformers.vlm.stock_path import StockPath
from lavis_cl.datasets.conversation import QuestionInContext, Turn
from lavis_cl.datasets.processors import OWN
from lavis_cl.errors import UserError
from lavis_cl.runners.batches import can_cache
from tests.backbones.transformers.test_vlm import encode, pictures, stock_of
from tests.small_models import build

WIDE, SQUARE, TALL = pictures()
IMAGES = [[WIDE], [SQUARE, TALL], [], [TALL]]
QUESTIONS = ["what color is it?", "Is <image 2> 2.5 times as tall?", "Why?", "how many circles are there?"]
ANSWERS = ["a long answer", "no", "red", "3"]
PROJECTOR, TEXT_ONLY = {"train_projector": True}, {"adapt_image_tokens": False}
CASES = {  # the family, its settings, and whether it takes the fast path
    "gemma3": ("gemma3", {}, False),
    "gemma4": ("gemma4", PROJECTOR, False),
    "paligemma": ("paligemma", {}, False),
    "internvl3": ("internvl3", PROJECTOR, True),
    "qwen3_5": ("qwen3_5", {}, True),
    "qwen3_5-text-only": ("qwen3_5", TEXT_ONLY, False),
    "llava_onevision": ("llava_onevision", TEXT_ONLY, True),
    "llava_onevision-projector": ("llava_onevision", PROJECTOR, False),
    "llava_next-projector": ("llava_next", PROJECTOR, False),
    "mistral3": ("mistral3", {}, True),
    "mistral3-projector": ("mistral3", PROJECTOR, False),
    "idefics3": ("idefics3", PROJECTOR, True),
    "qwen3_vl": ("qwen3_vl", TEXT_ONLY, True),
}


def said(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


def stock_inputs(processor, images, question, answer=None):
    """By the recipe of each model's own documentation. An answer comes without its end token."""
    if isinstance(processor, hf.PaliGemmaProcessor):
        if images:
            inputs = processor([images], "<image>" * len(images) + question, suffix=answer, return_tensors="pt")
        else:  # which its processor refuses
            inputs = processor.tokenizer(
                f"<bos>{question}\n", answer and f"{answer}<eos>", return_token_type_ids=True, return_tensors="pt"
            )
        cut = {key: inputs[key][:, :-1] for key in ("input_ids", "attention_mask", "token_type_ids") if answer}
        return {key: value for key, value in inputs.items() if key != "labels"} | cut
    options = {"enable_thinking": False} if "enable_thinking" in processor.chat_template else {}
    text = processor.apply_chat_template(conversation(images, question), add_generation_prompt=True, **options)
    text = re.sub(r"(?<=SYSTEM_PROMPT])\d{4}", "2025", text)
    text += f"{' ' if text.endswith(':') else ''}{answer}" if answer else ""
    has_start = text.startswith(("<bos>", "<s>"))
    return processor(
        text=text, images=[images] if images else None, add_special_tokens=not has_start, return_tensors="pt"
    )


def features_of(model):
    return encode(model, [images or None for images in IMAGES])


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_batch_with_one_several_and_no_images_has_the_stock_logits_and_answers(small_vlm, case, caplog):
    family, settings, is_fast = CASES[case]
    model, (stock, processor) = build(small_vlm(family), **settings), stock_of(small_vlm(family)["pretrained"])
    assert can_cache(model, {"name": OWN}) == is_fast == ("its own forward and generate" not in caplog.text)
    backbone, features = model.backbone, features_of(model)
    encoded = backbone.encode_questions(features, QUESTIONS)
    taught, summary = backbone.decode(encoded, ANSWERS), backbone.summarize(encoded)
    written = backbone.generate_texts(encoded, Decoding(num_beams=1, max_new_tokens=4))
    counts = backbone.count_prompt_tokens(features, QUESTIONS)
    for row, (images, question, answer) in enumerate(zip(IMAGES, QUESTIONS, ANSWERS, strict=True)):
        asked, whole = (stock_inputs(processor, images, question, text) for text in (None, answer))
        start, length = asked["input_ids"].shape[1], int(taught.mask[row].sum())
        assert counts[row] == start
        assert taught.targets[row, :length].tolist() == [*whole["input_ids"][0, start:].tolist(), backbone.end_token_id]
        output = stock(**whole, output_hidden_states=True)
        torch.testing.assert_close(taught.logits[row, :length], output.logits[0, start - 1 :], atol=2e-4, rtol=0)
        in_text = len(backbone._chat.prompt_ids(question, has_image=bool(images)))
        states = output.hidden_states[-1][0, start - in_text : start]
        torch.testing.assert_close(summary.question[row], states.mean(0), atol=2e-4, rtol=0)
        ids = stock.generate(**asked, do_sample=False, max_new_tokens=4, eos_token_id=backbone.end_token_ids)
        assert written[row] == processor.decode(ids[0, start:], skip_special_tokens=True).strip()


def on_both_paths(section, dtype=torch.float32, **settings):
    """With the same trained adapter."""
    fast, slow = (build(section, dtype, lora={"dropout": 0.0}, **settings) for _ in range(2))
    slow.backbone._take_stock_path()
    for model in (fast, slow):
        torch.manual_seed(0)
        model.backbone.adapters.add("trained")
        model.backbone.adapters.train_only("trained")
        for parameter in model.backbone.adapters.parameters("trained").values():
            parameter.data += 0.1 * torch.randn(parameter.shape)
    return fast, slow


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [(PROJECTOR, torch.float32), (TEXT_ONLY, torch.float32), (TEXT_ONLY, torch.bfloat16)],
    ids=["projector", "text only", "text only in bf16"],
)
def test_both_paths_train_route_and_write_alike(small_vlm, settings, dtype):
    """With a parallel adapter and a soft token too."""

    def outcome(model):
        backbone, features = model.backbone, features_of(model)
        branch = {backbone.feed_forward_layers()[0]: torch.sin}
        with model.autocast(), backbone.adapters.use("trained"), backbone.parallel_adapters(branch):
            encoded = backbone.extend(backbone.encode_questions(features, QUESTIONS), torch.eye(4, backbone.width))
            taught, described = backbone.decode(encoded, ANSWERS), backbone.embed_images(features)
            texts = [backbone.generate_texts(encoded, Decoding(beams, 1.0, max_new_tokens=2)) for beams in (1, 2)]
        taught.cross_entropy().sum().backward()
        gradient = torch.cat([p.grad.flatten() for p in backbone.adapters.parameters("trained").values()])
        return [taught.logits[taught.mask.bool()].float(), gradient, described], texts

    pair = on_both_paths(small_vlm("qwen3_vl"), dtype, gradient_checkpointing=True, **settings)
    (fast, fast_texts), (slow, slow_texts) = map(outcome, pair)
    for ours, stock in zip(fast, slow, strict=True):
        assert (ours - stock).norm() < (1e-4 if dtype == torch.float32 else 0.1) * stock.norm()
    assert fast_texts == slow_texts or dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["gemma3", "paligemma"])
def test_the_path_does_not_depend_on_the_precision(small_vlm, family):
    model = build(small_vlm(family), torch.bfloat16, **TEXT_ONLY)
    assert model.backbone.features_are_pixels and len(model.answer(features_of(model), QUESTIONS)) == 4


def test_a_change_of_the_logits_below_the_rounding_of_bf16_is_found(small_vlm, monkeypatch, caplog):
    forward = hf.LlavaForConditionalGeneration.forward

    @functools.wraps(forward)
    def capped(self, **inputs):
        output = forward(self, **inputs)
        output.logits = 30 * torch.tanh(output.logits / 30)
        return output

    monkeypatch.setattr(hf.LlavaForConditionalGeneration, "forward", capped)
    assert build(small_vlm("llava"), torch.bfloat16).backbone.features_are_pixels
    assert "it does more to the logits" in caplog.text and caplog.records[-1].levelno == logging.WARNING


def test_a_library_s_lack_of_memory_is_not_blamed_on_the_model(small_vlm, monkeypatch):
    model = build(small_vlm("llava"))
    monkeypatch.setattr(
        hf.LlavaModel, "get_image_features", Mock(side_effect=RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"))
    )
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        features_of(model)
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        build(small_vlm("llava"))


def test_a_model_that_would_see_its_answer_is_refused(small_vlm, monkeypatch):
    start = StockPath.__init__

    def without_marking_answers(self, *arguments):
        start(self, *arguments)
        self._marks["token_type_ids"] = (0, 0)

    monkeypatch.setattr(StockPath, "__init__", without_marking_answers)
    with pytest.raises(UserError, match=r"cannot drive .*\(paligemma\): .*other logits"):
        build(small_vlm("paligemma"), torch.bfloat16)


def prompt_of(backbone, question="Why?"):
    return backbone.tokenizer.decode(backbone._prompt_ids(QuestionInContext(question), True))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_earlier_turns_have_no_thought_as_in_the_template(small_vlm, family):
    backbone = build(small_vlm(family)).backbone
    ids = backbone._prompt_ids(QuestionInContext("Why?", history=(Turn("what color is it?", "red"),)), False)
    turns = [said("user", "what color is it?"), said("assistant", "red"), said("user", "Why?")]
    processor = hf.AutoProcessor.from_pretrained(small_vlm(family)["pretrained"])
    wanted = processor.apply_chat_template(turns, add_generation_prompt=True, enable_thinking=False)
    assert processor.decode(backbone._chat.opening_ids() + ids) == wanted


def test_with_thinking_on_the_answer_is_what_follows_the_thought(small_vlm):
    backbone = build(small_vlm("qwen3_5"), chat_template_options={"enable_thinking": True}).backbone
    assert prompt_of(backbone).endswith("assistant\n<think>\n")
    assert backbone.tokenizer.decode(backbone.target_tokens(["red"])[0][0]) == "\n</think>\n\nred<|im_end|>"
    rows = [backbone.tokenizer.encode(text) for text in ("is it green?\n</think>\n\nred<|im_end|>", "is it green?")]
    assert backbone.answers_in(rows) == ["red", ""]
    with pytest.raises(UserError, match="where a thought ends"):
        build(small_vlm("gemma4"), chat_template_options={"enable_thinking": True})


def test_a_template_with_no_switch_has_its_thought_closed_until_it_is_asked_for(small_vlm, tmp_path):
    folder = shutil.copytree(small_vlm("qwen3_5")["pretrained"], tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("enable_thinking is false", "false"))
    backbone = build(small_vlm("qwen3_5"), pretrained=str(folder)).backbone
    assert prompt_of(backbone).endswith("assistant\n<think>\n\n</think>\n\n")
    backbone.own_processor.stock.save_pretrained(folder)  # as an export does
    again = build(small_vlm("qwen3_5"), pretrained=str(folder), chat_template_options={"enable_thinking": True})
    assert prompt_of(again.backbone).endswith("assistant\n<think>\n")


def test_an_option_reaches_the_template_or_is_refused(small_vlm):
    backbone = build(small_vlm("qwen3_5"), chat_template_options={"add_vision_id": True}).backbone
    assert "Picture: " in backbone.tokenizer.decode(backbone.own_processor(WIDE)["input_ids"][0])
    assert prompt_of(backbone).endswith("</think>\n\n")
    with pytest.raises(UserError, match=r"chat_template_options\.add_vision_ids would do nothing"):
        build(small_vlm("qwen3_5"), chat_template_options={"add_vision_ids": True})


def test_a_tokenizer_that_adds_a_space_after_each_control_token_adds_no_other(small_vlm):
    """As llava-1.5-7b-hf's, for which `USER: <image>\\nWhat` has a space on each side of the image."""
    pieces = ["<pad>", "</s>", "<s>", "<image>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    llama = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    llama.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    llama.add_special_tokens(pieces[:4])
    processor = hf.AutoProcessor.from_pretrained(small_vlm("llava")["pretrained"])
    processor.tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=llama, eos_token="</s>")
    chat = Chat(processor, 50, 50)
    wanted = processor.tokenizer.encode(processor.apply_chat_template([said("user", "a")], add_generation_prompt=True))
    assert chat.opening_ids() + chat.prompt_ids("a", has_image=False) == wanted
    assert chat.prompt_ids("a")[0] == pieces.index("▁")
    assert chat.prompt_ids("a<s>a").count(pieces.index("▁")) == chat.prompt_ids("a").count(pieces.index("▁"))
