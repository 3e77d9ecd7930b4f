"""LLaVA-1.5 before its instruction tuning, put together from a language model, CLIP and the pre-training projector."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    CLIPImageProcessor,
    CLIPVisionConfig,
    CLIPVisionModel,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from lavis_cl.backbones.transformers.loading import load_pretrained, require_complete
from lavis_cl.backbones.vlm_settings import VlmSettings
from lavis_cl.backbones.weights import load_weights, locate, read_weights
from lavis_cl.errors import UserError

VICUNA_V1 = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, "
    "and polite answers to the user's questions. "
    "{% for turn in messages %}{{ 'USER: ' if turn.role == 'user' else ' ASSISTANT: ' }}"
    "{% for part in turn.content %}{{ '<image>\\n' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '' if turn.role == 'user' else eos_token }}{% endfor %}{{ ' ASSISTANT:' if add_generation_prompt else '' }}"
)
_STORED_NAMES = {"linear_1": "model.mm_projector.0", "linear_2": "model.mm_projector.2"}


def vicuna_v1(tokenizer: Any) -> str:
    """LLaVA's code tokenises the text after the image apart, so SentencePiece puts a space before it. Of the
    tokenizers that transformers makes of such a model, some do that too, and the others need it in the template."""
    apart, together = (tokenizer.encode(text, add_special_tokens=False) for text in ("\n", "<image>\n"))
    return VICUNA_V1 if together[-len(apart) :] == apart else VICUNA_V1.replace("<image>", "<image> ")


def _tokenizer(source: str) -> Any:
    """Vicuna's is only a SentencePiece model. Without that package, transformers asks for tiktoken."""
    try:
        return AutoTokenizer.from_pretrained(locate(source))
    except (ValueError, ImportError):
        if find_spec("sentencepiece"):
            raise
        raise UserError(f"the tokenizer of {source} needs a package; run pip install sentencepiece") from None


def assembled_processor(settings: VlmSettings) -> LlavaProcessor:
    tokenizer = _tokenizer(settings.pretrained)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    return LlavaProcessor(
        CLIPImageProcessor.from_pretrained(locate(settings.vision_model)),
        tokenizer,
        patch_size=CLIPVisionConfig.from_pretrained(locate(settings.vision_model)).patch_size,
        vision_feature_select_strategy="default",  # without the class token
        num_additional_image_tokens=1,
    )


def assembled_config(settings: VlmSettings) -> LlavaConfig:
    """The image's vectors are those of CLIP's last layer but one."""
    language, image_id = (
        AutoConfig.from_pretrained(locate(settings.pretrained)),
        assembled_processor(settings).image_token_id,
    )
    language.vocab_size = max(language.vocab_size, image_id + 1)
    vision = CLIPVisionConfig.from_pretrained(locate(settings.vision_model))
    return LlavaConfig(text_config=language, vision_config=vision, image_token_index=image_id, vision_feature_layer=-2)


def assembled_model(settings: VlmSettings, config: LlavaConfig) -> Any:
    language, missing = load_pretrained(AutoModelForCausalLM, settings.pretrained, dtype="auto")
    require_complete(settings.pretrained, missing)
    vision, missing = load_pretrained(CLIPVisionModel, settings.vision_model, dtype="auto")
    require_complete(settings.vision_model, missing)
    projector = LlavaMultiModalProjector(config)

    def stored_name(name: str) -> str:
        layer, _, kind = name.partition(".")
        return f"{_STORED_NAMES[layer]}.{kind}"

    load_weights(projector, read_weights(settings.projector), settings.projector, stored_name=stored_name)
    # The image's token is only a placeholder. As a copy of the unknown token's, its output row is never the likeliest.
    known = language.get_input_embeddings().num_embeddings
    language.resize_token_embeddings(config.text_config.vocab_size, mean_resizing=False)
    for table in (language.get_input_embeddings(), language.get_output_embeddings()):
        table.weight.data[known:] = table.weight.data[0]
    with torch.device("meta"):
        model = LlavaForConditionalGeneration(config)
    model.model.language_model, model.lm_head = language.base_model, language.get_output_embeddings()
    model.model.vision_tower, model.model.multi_modal_projector = vision, projector
    # transformers finds a part by its config's identity, when we choose that part's attention.
    model.config.text_config, model.config.vision_config = language.config, vision.config
    return model.eval()
