"""The small data set and backbones on which the contract is checked. They are made on the spot, and need no network."""

import json
import random
import string
from pathlib import Path
from typing import Any

import torch
import yaml
from lavis.models.med import BertConfig, XBertEncoder, XBertLMHeadDecoder
from lavis.models.vit import VisionTransformerEncoder
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch import nn
from transformers import BertTokenizerFast

from lavis_cl.backbones.lavis.blip_vqa import med_defaults
from lavis_cl.seeds import seeded

# A task has its own background, questions and answer, so that a few steps can learn it. No bare backbone gives these
# answers. The questions differ in length, so that a batch needs padding.
TASKS = {
    "count": ("navy", ("how many objects are there?", "how many circles are there in the picture?"), "3"),
    "color": ("maroon", ("what color is it?", "which color does the thing have?"), "green"),
    "shape": ("olive", ("which shape is red?", "what shape is at the top left?"), "square"),
}
SIZES = {"train": 13, "test": 4}  # in steps of four, the last has one sample, and so nothing for a second rank
EPOCHS = {"blip2": 3, "blip": 5}
RUN = {
    "device": "cpu",
    "precision": "fp32",
    "global_batch_size": 4,
    "batch_size_train": 4,
    "init_lr": 0.01,
    "min_lr": 0.005,
    "output_dir": "unused",
}


def write_projects(folder: Path) -> dict[str, Path]:
    """A project file for each backbone."""
    _write_data(folder / "data")
    data = {"root": str(folder / "data"), "cache_dir": str(folder / "cache")}
    data_section = {"custom": data | {"unlabelled": {"name": "scenes", "train_scenes": 8, "test_scenes": 1}}}
    models = {"blip2": {"arch": "blip2_t5_cl", "model_type": "tiny"}, "blip": _write_blip(folder / "blip")}
    for name, model in models.items():
        model["decoding"] = {"num_beams": 2, "max_new_tokens": 3, "length_penalty": 1.0}
        project = {"model": model, "datasets": data_section, "run": RUN | {"max_epoch": EPOCHS[name]}}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(project))
    return {name: folder / f"{name}.yaml" for name in models}


def _write_data(folder: Path) -> None:
    folder.mkdir(parents=True)
    rng = random.Random(0)
    for split, size in SIZES.items():
        lines = []
        for task, (background, questions, answer) in TASKS.items():
            for index in range(size):
                image, name = Image.new("RGB", (64, 64), background), f"{split}-{task}-{index}.png"
                x, y = rng.randrange(48), rng.randrange(48)
                ImageDraw.Draw(image).rectangle((x, y, x + 14, y + 14), "white")
                image.save(folder / name)
                lines.append({"image": name, "question": questions[index % 2], "answer": answer, "task": task})
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, lines)))


def _write_blip(folder: Path) -> dict[str, Any]:
    """LAVIS's modules at a small size. Returns the `model` section."""
    folder.mkdir()
    texts = [text for _, questions, answer in TASKS.values() for text in (*questions, answer)]
    words = sorted({word for text in texts for word in text.replace("?", "").split()} | {*string.ascii_lowercase})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", ":", *words]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    BertTokenizerFast(str(folder / "vocab.txt")).save_pretrained(folder)
    vit = {"patch_size": 16, "embed_dim": 32, "depth": 1, "num_heads": 2}
    bert = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    bert["vocab_size"] = len(vocabulary) + 2  # with BLIP's two start tokens
    with seeded("contract"):
        config = BertConfig(**med_defaults() | bert | {"encoder_width": 32})
        model = nn.ModuleDict()
        model["visual_encoder"] = VisionTransformerEncoder(img_size=32, **vit)
        model["text_encoder"] = XBertEncoder(config, add_pooling_layer=False)
        model["text_decoder"] = XBertLMHeadDecoder(config)
        for parameter in model.parameters():
            if parameter.ndim > 1:  # large enough that the output depends on every input
                parameter.data = torch.randn(parameter.shape) / parameter[0].numel() ** 0.5
        _teach_echo(model.eval(), range(len(vocabulary) - len(words), len(vocabulary)), vocabulary.index("[SEP]"))
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    sources = {"pretrained": str(folder), "tokenizer": str(folder)}
    return {
        "arch": "blip_vqa_cl",
        "model_type": "base",
        **sources,
        "image_size": 32,
        "vit_config": vit,
        "med_config": bert,
    }


def _teach_echo(model: nn.ModuleDict, words: range, end: int) -> None:
    """Teaches it to repeat a question's first word, or adapters in the encoder would have no say in the answer."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    vit: Any = model["visual_encoder"]
    decode, encode, stop = (torch.full((32, 1), token) for token in (words.stop, words.stop + 1, end))
    with torch.no_grad():
        images = vit.forward_features(torch.randn(32, 3, 32, 32))
    for step in range(150):
        text = torch.randint(words.start, words.stop, (32, 1 + step % 8))
        question, answer = torch.cat([encode, text, stop], 1), torch.cat([decode, text[:, :1], stop], 1)
        fused = model["text_encoder"](question, torch.ones_like(question), encoder_hidden_states=images)[0]
        model["text_decoder"](answer, encoder_hidden_states=fused, labels=answer).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
