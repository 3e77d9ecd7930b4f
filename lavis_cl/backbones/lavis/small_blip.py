"""A small BLIP that is made on the spot, for checking methods with no download."""

import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lavis.models.med import BertConfig, XBertEncoder, XBertLMHeadDecoder
from lavis.models.vit import VisionTransformerEncoder
from safetensors.torch import save_file
from torch import nn
from transformers import BertTokenizerFast

from lavis_cl.backbones.lavis.blip_vqa import med_defaults
from lavis_cl.seeds import seeded


def write_small_blip(folder: Path, texts: Iterable[str]) -> dict[str, Any]:
    """LAVIS's modules at a small size, with the words of `texts` as their vocabulary. Returns the `model` section."""
    folder.mkdir()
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
        encoded = model["text_encoder"](question, torch.ones_like(question), encoder_hidden_states=images)[0]
        model["text_decoder"](answer, encoder_hidden_states=encoded, labels=answer).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
