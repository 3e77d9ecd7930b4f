"""Loads a model and its processor through transformers' Auto classes, and says which ones cannot be driven."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from lavis_cl.backbones.out_of_memory import is_out_of_memory
from lavis_cl.backbones.transformers.loading import load_pretrained, quietly, require_complete
from lavis_cl.backbones.transformers.vlm.llava import assembled_config, assembled_model, assembled_processor, vicuna_v1
from lavis_cl.backbones.transformers.vlm.prompting import without_prompting
from lavis_cl.backbones.transformers.vlm.templates import plain_template, set_options
from lavis_cl.backbones.vlm_settings import VlmSettings
from lavis_cl.backbones.weights import locate
from lavis_cl.errors import UserError, unknown
from lavis_cl.seeds import seeded

logger = logging.getLogger(__name__)


class UnsupportedModel(Exception):
    """Says what about the model is in the way."""


@contextmanager
def refusing_unsupported(source: str, kind: str = "") -> Iterator[None]:
    """A model of an unforeseen kind can fail in any way, and the user is told which model it was."""
    try:
        yield
    except (UserError, OSError, MemoryError):
        raise
    except ImportError as error:
        raise UserError(f"{source} needs a package that is missing: {' '.join(str(error).split())[:300]}") from None
    except Exception as error:
        if is_out_of_memory(error):  # the runner then takes a smaller batch
            raise
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{source} comes with code of its own, which is not run unless you add "
                "--options model.trust_remote_code=true"
            ) from None
        raise UserError(f"hf_vlm_cl cannot drive {source}{f' ({kind})' if kind else ''}: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, UnsupportedModel) else f"{type(error).__name__}: {str(error)[:200]}"


def load_config(settings: VlmSettings) -> Any:
    with refusing_unsupported(settings.pretrained), quietly():
        if settings.vision_model:
            return assembled_config(settings)
        config = AutoConfig.from_pretrained(locate(settings.pretrained), trust_remote_code=settings.trust_remote_code)
    with refusing_unsupported(settings.pretrained, config.model_type):
        if config.get_text_config(decoder=True) is config and not hasattr(config, "vision_config"):
            raise UnsupportedModel("it is not a model that reads images and writes text")
        if config.is_encoder_decoder:
            raise UnsupportedModel("its language model has an encoder")
        if getattr(config, "quantization_config", None):
            raise UnsupportedModel(
                "its weights are quantised already; name the original, and set model.load_in_4bit=true"
            )
    return config


def load_processor(settings: VlmSettings) -> Any:
    """With the changes of `model.image_processor`."""
    with quietly():
        remote = {"trust_remote_code": settings.trust_remote_code}
        processor = (
            assembled_processor(settings)
            if settings.vision_model
            else AutoProcessor.from_pretrained(locate(settings.pretrained), **remote)
        )
    tokenizer = getattr(processor, "tokenizer", processor)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one without a word
        raise UserError(f"{settings.pretrained} has no tokenizer.json or tokenizer.model; download it again")
    if settings.chat_template == "vicuna_v1":
        processor.chat_template = vicuna_v1(tokenizer)
    if not hasattr(processor, "image_processor") or not getattr(processor, "image_token", None):
        raise UnsupportedModel("it has no processor that puts an image among the text's tokens")
    if not processor.chat_template:
        logger.warning("%s has no chat template, so it reads the image and then model.prompt.", settings.pretrained)
        processor.chat_template = plain_template(str(processor.image_token))
    if isinstance(processor.chat_template, dict):
        processor.chat_template = processor.chat_template["default"]
    processor.chat_template = without_prompting(processor.chat_template)
    set_options(processor, settings.chat_template_options)
    if "strftime_now(" in processor.chat_template:
        raise UnsupportedModel("its chat template holds today's date, so its answers could change from day to day")
    if changes := {key: deepcopy(value) for key, value in settings.image_processor.items() if value is not None}:
        for key in (key for key in changes if key.endswith("_pixels") and "size" in changes):
            raise UserError(
                f"model.image_processor has both size and {key}, which the model type may have set; give {key} alone, "
                f"or add model.image_processor.{key}=null"
            )
        own = processor.image_processor
        known = {key for key in own.valid_kwargs.__annotations__ if key.endswith("_pixels") or hasattr(own, key)}
        for key in changes.keys() - known:
            raise unknown("key", key, known, prefix="model.image_processor.")
        kept = {
            key: value for key, value in own.to_dict().items() if not (key.endswith("_pixels") and "size" in changes)
        }
        processor.image_processor = type(own)(**kept | changes)
    return processor


def load_model(settings: VlmSettings, config: Any) -> Any:
    """In the precision of its files, so that a 7B model takes 14 GB of the host's memory."""
    remote = {"trust_remote_code": settings.trust_remote_code}
    if settings.random_weights:
        with seeded("random weights"), quietly():
            return AutoModelForImageTextToText.from_config(config, dtype=config.dtype, **remote)
    if settings.vision_model:
        return assembled_model(settings, config)
    model, missing = load_pretrained(AutoModelForImageTextToText, settings.pretrained, dtype="auto", **remote)
    require_complete(settings.pretrained, missing)
    return model
