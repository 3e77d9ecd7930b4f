"""Saves two small random BLIP-2 models beside this file, each with the logits that transformers computes for it.

Run it in an environment of its own, with torch and a current transformers, and without LAVIS.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors
from transformers import Blip2Config, Blip2ForConditionalGeneration, PreTrainedTokenizerFast

HERE = Path(__file__).parent
PROMPTS = ["Question: why? Short answer:", "Question: what color is the thing at the top left? Short answer:"]
ANSWERS = ["top left", "red"]
QUERIES, WIDTH = 4, 16
LAYERS = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}


def t5():
    tokenizer = Tokenizer.from_file(str(HERE.parents[2] / "lavis_cl/assets/tiny/t5/tokenizer.json"))
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    return tokenizer, sizes | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def opt():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([*PROMPTS, *ANSWERS] * 2, special_tokens=["<s>", "<pad>", "</s>", "<unk>"])
    trained.post_processor = processors.TemplateProcessing("</s> $A", special_tokens=[("</s>", 2)])
    sizes = LAYERS | {"ffn_dim": 24, "word_embed_proj_dim": WIDTH, "max_position_embeddings": 160}
    return Tokenizer.from_str(trained.to_str()), sizes


def logits(model, tokenizer, pixels, prompt, answer):
    ids = [model.config.image_token_index] * QUERIES + tokenizer(prompt).input_ids
    if not model.config.use_decoder_only_language_model:
        return model(pixels[None], torch.tensor([ids]), labels=torch.tensor([tokenizer(answer).input_ids])).logits[0]
    target = tokenizer(f" {answer}\n", add_special_tokens=False).input_ids
    return model(pixels[None], torch.tensor([ids + target[:-1]])).logits[0, -len(target) :]


for language, shard_size in ((t5, "60KB"), (opt, "1GB")):
    folder, (plain, sizes) = HERE / language.__name__, language()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="</s>", pad_token="<pad>")
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    config = Blip2Config(
        vision_config=LAYERS | {"intermediate_size": 27, "image_size": 28, "patch_size": 14},
        qformer_config=LAYERS | {"intermediate_size": 24, "num_hidden_layers": 3},
        text_config=sizes | {"model_type": language.__name__, "vocab_size": len(tokenizer)},
        num_query_tokens=QUERIES,
        image_token_index=len(tokenizer) - 1,
    )
    torch.manual_seed(0)
    model = Blip2ForConditionalGeneration(config).eval().requires_grad_(False)
    for parameter in model.parameters():  # values that 16 bits hold exactly, as in the released files
        parameter.copy_((parameter + 0.25 * torch.randn(parameter.shape)).bfloat16())
    pixels = torch.randn(len(PROMPTS), 3, 28, 28)
    found = {
        f"logits_{n}": logits(model, tokenizer, *row)
        for n, row in enumerate(zip(pixels, PROMPTS, ANSWERS, strict=True))
    }
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
    about = json.dumps({"prompts": PROMPTS, "answers": ANSWERS, "transformers": transformers.__version__})
    save_file({"pixels": pixels} | found, HERE / f"{language.__name__}_expected.safetensors", {"about": about})
