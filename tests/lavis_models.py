"""LAVIS's own models with random weights, as references, and their weights as files in the released layouts."""

import re
import shutil
import string
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from lavis.common.utils import get_abs_path
from lavis.models import eva_vit, med, vit
from lavis.models.albef_models.albef_vqa import AlbefVQA
from lavis.models.blip2_models import Qformer, blip2, blip2_opt, blip2_t5
from lavis.models.blip_models.blip_vqa import BlipVQA
from tokenizers import ByteLevelBPETokenizer
from transformers import BertTokenizer, GPT2Tokenizer

from lavis_cl.config.user_code import import_file
from tests.small_models import TINY_T5, randomize

BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
VIT = {"patch_size": 16, "embed_dim": 24, "depth": 2, "num_heads": 2}


@contextmanager
def blip2_without_downloads(**bert_sizes):
    with ExitStack() as stack:
        stack.enter_context(patch.object(blip2.Blip2Base, "init_tokenizer", lambda self: None))
        stack.enter_context(
            patch.object(Qformer.BertConfig, "from_pretrained", lambda _: Qformer.BertConfig(**bert_sizes))
        )
        stack.enter_context(
            patch.object(Qformer.BertLMHeadModel, "from_pretrained", lambda _, config: Qformer.BertLMHeadModel(config))
        )
        yield


def small_blip2(folder):
    shutil.copytree(TINY_T5, folder / "t5", ignore=shutil.ignore_patterns("*.safetensors"))
    t5_config = blip2_t5.T5Config.from_pretrained(folder / "t5", d_model=32, d_ff=48, num_layers=2, num_heads=2)
    torch.manual_seed(0)
    t5 = blip2_t5.T5ForConditionalGeneration(t5_config)
    t5.lm_head.weight.data *= 0.3
    t5.lm_head.weight.data[t5_config.eos_token_id] *= 3  # so that answers end at different lengths
    t5.save_pretrained(folder / "t5")
    return _around(blip2_t5.Blip2T5, "t5", "pretrain_flant5xl", folder)


def small_opt(folder):
    trained, special = ByteLevelBPETokenizer(), ["<s>", "<pad>", "</s>", "<unk>"]
    trained.train_from_iterator(["Question: what color is the thing? Short answer: red"] * 2, special_tokens=special)
    (folder / "opt").mkdir()
    roles = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    tokenizer = GPT2Tokenizer(*trained.save_model(str(folder / "opt")), add_bos_token=True, **roles)
    tokenizer.save_pretrained(folder / "opt")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "ffn_dim": 48}
    opt = blip2_opt.OPTForCausalLM(blip2_opt.OPTConfig(vocab_size=len(tokenizer), **sizes))
    randomize(opt)
    opt.half().save_pretrained(folder / "opt")
    return _around(partial(blip2_opt.Blip2OPT, max_txt_len=128), "opt", "pretrain_opt2.7b", folder)


def _around(model_class, language, model_type, folder):
    """A BLIP-2 around the language model that `folder` holds."""
    source = {f"{language}_model": str(folder / language)}
    layer_norm = partial(torch.nn.LayerNorm, eps=1e-6)
    encoder = eva_vit.VisionTransformer(img_size=32, mlp_ratio=2.0, qkv_bias=True, norm_layer=layer_norm, **VIT)
    with blip2_without_downloads(**BERT), patch.object(blip2, "create_eva_vit_g", lambda *_: encoder.eval()):
        reference = model_class(num_query_token=4, **source).float().eval()
    for part in ("visual_encoder", "ln_vision", "Qformer", f"{language}_proj"):
        randomize(getattr(reference, part))
    torch.save(encoder.state_dict() | {"head.weight": torch.zeros(1)}, folder / "vit.pth")
    bridge = {k: v for k, v in reference.state_dict().items() if not k.startswith(("visual_encoder", *source))}
    torch.save({"model": bridge}, folder / "blip2.pth")
    return reference, source | {
        "arch": f"blip2_{language}_cl",
        "model_type": model_type,
        "pretrained": str(folder / "blip2.pth"),
        "vit_weights": str(folder / "vit.pth"),
        "image_size": 32,
        "num_query_token": 4,
        "vit_config": VIT | {"mlp_ratio": 2.0},
        "qformer_config": BERT,
        "lora": {"rank": 4, "scale": 1.0},
    }


def _bert_tokenizer(folder):
    letters = string.ascii_lowercase + string.digits
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", *letters, *(f"##{c}" for c in letters)]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    tokenizer = BertTokenizer(folder / "vocab.txt")
    tokenizer.save_pretrained(folder)
    return tokenizer


def small_albef(folder):
    page = (Path(__file__).parents[1] / "docs/own-backbone.md").read_text()
    (folder / "albef.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    import_file("backbone_file", folder / "albef.py")
    tokenizer, vit_sizes = _bert_tokenizer(folder), VIT | {"embed_dim": BERT["hidden_size"]}
    sizes = BERT | {"vocab_size": len(tokenizer), "encoder_width": BERT["hidden_size"], "fusion_layer": 1}
    stock = med.BertConfig.from_json_file(get_abs_path("configs/models/med_config_albef.json")).to_dict() | sizes
    with patch.object(BertTokenizer, "from_pretrained", lambda _: tokenizer):
        reference = AlbefVQA(
            vit.VisionTransformerEncoder(img_size=32, **vit_sizes),
            med.XBertEncoder(med.BertConfig(**stock), add_pooling_layer=False),
            med.BertLMHeadModel(med.BertConfig(**stock | {"fusion_layer": 0, "num_hidden_layers": 1})),
        ).eval()
    randomize(reference)
    torch.save({"model": reference.state_dict()}, folder / "albef.pth")
    return reference, {
        "backbone_file": str(folder / "albef.py"),
        "arch": "albef_vqa_cl",
        "model_type": "default",
        "pretrained": str(folder / "albef.pth"),
        "tokenizer": str(folder),
        "image_size": 32,
        "vit_config": vit_sizes,
        "bert_config": sizes,
        "lora": {"rank": 4, "scale": 1.0},
    }


def small_blip(folder):
    tokenizer = _bert_tokenizer(folder)
    sizes = BERT | {"vocab_size": len(tokenizer) + 2}

    def config(encoder_width):
        chosen = med.BertConfig.from_json_file(get_abs_path("configs/models/med_config.json"))
        chosen.update(sizes | {"encoder_width": encoder_width})
        return chosen

    torch.manual_seed(0)
    with patch.object(BertTokenizer, "from_pretrained", lambda _: tokenizer):
        reference = BlipVQA(
            vit.VisionTransformerEncoder(img_size=32, **VIT),
            med.XBertEncoder(config(VIT["embed_dim"]), add_pooling_layer=False),
            med.XBertLMHeadDecoder(config(BERT["hidden_size"])),
            max_txt_len=128,
        ).eval()
    randomize(reference)
    reference.text_decoder.cls.predictions.bias.data[tokenizer.sep_token_id] += 2
    torch.save({"model": reference.state_dict() | {"image_queue": torch.zeros(1)}}, folder / "blip.pth")
    return reference, {
        "arch": "blip_vqa_cl",
        "model_type": "base",
        "pretrained": str(folder / "blip.pth"),
        "tokenizer": str(folder),
        "image_size": 32,
        "vit_config": VIT,
        "med_config": sizes,
        "lora": {"rank": 4},
    }
