"""A LLaVA with random weights and a made-up tokenizer, for checks and benchmarks that need no download."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForImageTextToText,
    CLIPImageProcessor,
    LlavaConfig,
    LlavaProcessor,
    PreTrainedTokenizerFast,
)

from lavis_cl.backbones.transformers.loading import quietly
from lavis_cl.seeds import seeded

# It writes what LLaVA-1.5's does for one question, and like it, puts no end token after an answer.
_TEMPLATE = (
    "<s>SYSTEM{% for turn in messages %}{{ turn.role | upper }}: {% for part in turn.content %}"
    "{{ '<image>\\n' if part.type == 'image' else part.text + ' ' }}{% endfor %}{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt else '' }}"
)


def transformer(width: int, feed_forward: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": feed_forward,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def word_tokenizer(texts: Iterable[str], control: Sequence[str]) -> PreTrainedTokenizerFast:
    """One token for each word of the texts, and bytes for all else. The first two of `control` pad and end a text."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = {word for text in texts for word, _ in splitter.pre_tokenize_str(f"{text} {text}")}
    pieces = [*control, *sorted(words | set(splitter.alphabet()))]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens(list(control))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=control[0], eos_token=control[1])


def llava_parts(
    texts: Iterable[str], language: dict[str, Any], vision: dict[str, Any], system: str = ""
) -> tuple[LlavaConfig, LlavaProcessor]:
    """`language` and `vision` are keys of Llama's and CLIP's configurations. `system` opens every chat."""
    tokenizer = word_tokenizer([*texts, system, "USER ASSISTANT"], ["<pad>", "</s>", "<s>", "<image>"])
    language = {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2} | language
    processor = LlavaProcessor(
        CLIPImageProcessor(size={"shortest_edge": vision["image_size"]}, crop_size=vision["image_size"]),
        tokenizer,
        patch_size=vision["patch_size"],
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE.replace("SYSTEM", system),
    )
    return LlavaConfig(text_config=language, vision_config=vision, image_token_index=3), processor


def write_random(folder: Path, config: Any, processor: Any) -> dict[str, Any]:
    """Returns the `model` section that loads it. The weights are large enough for every input to matter."""
    with seeded("small model"), quietly():
        model = AutoModelForImageTextToText.from_config(config)
        for weight in (parameter.data for parameter in model.parameters() if parameter.ndim > 1):
            weight.normal_(std=weight[0].numel() ** -0.5)
        model.get_output_embeddings().weight.data.mul_(3)  # so that a few steps can make it sure of a token
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
    return {"arch": "hf_vlm_cl", "model_type": "default", "pretrained": str(folder), "instruction": ""}


def write_small_llava(folder: Path, texts: Iterable[str]) -> dict[str, Any]:
    vision = transformer(16, 32, 2, 2) | {"image_size": 32, "patch_size": 16}
    return write_random(folder, *llava_parts(texts, transformer(32, 64, 2, 2), vision))
