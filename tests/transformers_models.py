"""Transformers' own BLIP-2 with random weights, as a reference, and its weights as a folder that it saved."""

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors
from transformers import Blip2Config, Blip2ForConditionalGeneration, PreTrainedTokenizerFast

from lavis_cl.backbones.transformers.loading import quietly
from tests.small_models import TINY_T5, randomize

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def small_blip2(folder):
    tokenizer = Tokenizer.from_file(str(TINY_T5 / "tokenizer.json"))
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    reference = _around(tokenizer, "t5", sizes | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False})
    head = 0.3 * torch.randn(reference.language_model.lm_head.weight.shape)
    head[tokenizer.token_to_id("</s>")] *= 3  # so that answers end at different lengths
    reference.language_model.lm_head.weight = torch.nn.Parameter(head)  # a head of its own, as Flan-T5 has
    return reference, _save(reference, tokenizer, folder) | {"arch": "blip2_t5_cl", "model_type": "hf_flant5xl"}


def small_opt(folder):
    trained, special = ByteLevelBPETokenizer(), ["<s>", "<pad>", "</s>", "<unk>"]
    trained.train_from_iterator(["Question: what color is the thing? Short answer: red"] * 2, special_tokens=special)
    trained.post_processor = processors.TemplateProcessing("</s> $A", special_tokens=[("</s>", 2)])
    tokenizer = Tokenizer.from_str(trained.to_str())
    reference = _around(tokenizer, "opt", LAYERS | {"ffn_dim": 48, "word_embed_proj_dim": 32})
    randomize(reference.language_model)
    reference.language_model.lm_head.weight.data *= 0.3  # or the tied head would only repeat the last token
    for layer in reference.language_model.model.decoder.layers:
        layer.fc2.weight.data *= 3
    return reference, _save(reference, tokenizer, folder) | {"arch": "blip2_opt_cl", "model_type": "hf_opt2.7b"}


def _around(tokenizer, language, sizes):
    tokenizer.add_special_tokens(["<image>"])
    config = Blip2Config(
        vision_config=LAYERS | {"hidden_size": 24, "intermediate_size": 48, "image_size": 32, "patch_size": 16},
        qformer_config=LAYERS | {"intermediate_size": 48},
        text_config=sizes | {"model_type": language, "vocab_size": tokenizer.get_vocab_size()},
        num_query_tokens=4,
        image_token_index=tokenizer.token_to_id("<image>"),
    )
    torch.manual_seed(0)
    reference = Blip2ForConditionalGeneration(config).eval()
    for part in (reference.vision_model, reference.qformer, reference.language_projection):
        randomize(part)
    reference.query_tokens.data.normal_()
    return reference


def _save(reference, tokenizer, folder):
    with quietly():
        reference.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", pad_token="<pad>").save_pretrained(folder)
    return {"pretrained": str(folder), "image_size": 32, "lora": {"rank": 4, "scale": 1.0}}
