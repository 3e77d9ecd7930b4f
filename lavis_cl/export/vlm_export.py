"""An adapter of `hf_vlm_cl` for stock peft, or merged into a whole model that transformers loads alone.

The processor's chat template adds the run's prompt and instruction, so send it the bare question. Merged weights are
stored in fp32, because bf16 would round away much of a small update.

An adapter on the text alone is exported as peft's activated LoRA. It needs one beam, and does nothing for a question
with no image. A server that ignores `alora_invocation_tokens` gives other answers.
"""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import GenerationConfig

from lavis_cl.backbones.downloads import at_revisions
from lavis_cl.backbones.four_bit import without_needless_bitsandbytes
from lavis_cl.backbones.transformers.loading import quietly
from lavis_cl.backbones.transformers.vlm.backbone import VlmBackbone
from lavis_cl.backbones.transformers.vlm.prompting import with_prompting
from lavis_cl.backbones.transformers.vlm.quantization import STOCK_SETTINGS, rounded
from lavis_cl.backbones.weights import locate
from lavis_cl.config.project_file import Project, as_dict, naming_keys
from lavis_cl.datasets.processors import UNPADDED, scoring_processor
from lavis_cl.errors import UserError
from lavis_cl.export import vllm
from lavis_cl.export.exported import Choice, inference_settings, write_adapter, write_readme
from lavis_cl.models.settings import all_schemas, parse_backbone
from lavis_cl.storage.checkpoint import Checkpoint
from lavis_cl.storage.export_folder import exporting
from lavis_cl.storage.files import write_json

_CHANGEABLE = ("model.pretrained", "model.vision_model", "model.projector", "model.trust_remote_code")
logger = logging.getLogger(__name__)


def export_vlm(
    checkpoint: Checkpoint, choice: Choice, tensors: dict[str, Tensor], out: Path, merge: bool, options: Sequence[str]
) -> None:
    backbone = _base(checkpoint, options)
    settings, lora, trained = backbone.settings, checkpoint.metadata.model["lora"], checkpoint.metadata.run.backbone
    if settings.random_weights and not merge:
        raise UserError("no stock model has this run's random weights; add --merge to write them too")
    if settings.vision_model and not merge:
        raise UserError("this run's model was put together from parts; add --merge to write it as a whole")
    first_token = None if settings.adapt_image_tokens else _first_adapted_token(backbone, choice, merge)
    source, precision = locate(settings.pretrained), trained.precision if trained else "float32"
    source = str(Path(source).absolute()) if Path(source).exists() else source
    inference: dict[str, Any] = inference_settings(checkpoint, choice) | {"base_model": source}
    inference["precision"] = "float32" if merge else precision
    processor = backbone.own_processor.stock
    if not choice.writes:
        if inference["instruction"] is None:
            inference["instruction"] = settings.instruction
        lowercase = settings.question_cleaning == "lowercase"
        template = processor.chat_template
        processor.chat_template = with_prompting(template, settings.prompt, inference["instruction"], lowercase)
    # The base model's own generation settings, such as Qwen-VL's penalty on repeats, played no part in the run.
    plain = {"do_sample": False, "repetition_penalty": 1.0, "pad_token_id": backbone.end_token_id}
    sampling = {"top_p": 1.0} if choice.decoding["temperature"] else {}
    inference["generate"] = plain | sampling | inference["generate"] | {"eos_token_id": backbone.end_token_ids}
    if is_quantized := settings.load_in_4bit and not merge:
        inference["quantization"] = _quantization(backbone, precision)
    copied = [*map(backbone.stored_name, backbone.copied_modules())]
    kind, is_activated = backbone.stock.config.model_type, first_token is not None
    vllm_obstacle = vllm.obstacle(kind, tensors, lora["rank"], bool(copied), is_activated, is_quantized)
    with exporting(out) as folder, quietly(), tempfile.TemporaryDirectory(dir=folder.parent) as apart:
        write_adapter(Path(apart) if merge else folder, tensors, lora, source, copied, first_token)
        if merge:
            model = _merged(backbone, apart, getattr(torch, precision))
            model.generation_config = GenerationConfig(**inference["generate"])
            model.save_pretrained(folder)
        processor.save_pretrained(folder)
        write_json(folder / "inference.json", inference)
        flags = {"is_merged": merge, "is_quantized": is_quantized, "is_remote": settings.trust_remote_code}
        pads = settings.pad_to_square and scoring_processor(checkpoint)["name"] != UNPADDED
        flags |= {"pads": pads, "is_activated": is_activated}
        for_vllm = {"vllm_obstacle": vllm_obstacle, "vllm_rank": vllm.rank_limit(lora["rank"])}
        write_readme(folder, "vlm.md.jinja", checkpoint, choice, **flags, **for_vllm)
    if vllm_obstacle and not merge:
        logger.warning("peft loads this adapter. %s", vllm_obstacle)


def _first_adapted_token(backbone: VlmBackbone, choice: Choice, merge: bool) -> int:
    """For peft's activated LoRA, which carries an adapter that acts on the text alone."""
    start = "this run's adapters act on the text alone (model.adapt_image_tokens=false)"
    if merge:
        raise UserError(
            f"{start}, and merged weights would act on the image too; leave out --merge, or train with "
            "model.adapt_image_tokens=true"
        )
    if choice.decoding["num_beams"] > 1:
        raise UserError(f"{start}, and peft cannot search with beams through such an adapter")
    if (token := backbone.image_end_id) is None:
        raise UserError(f"{start}, and this model ends an image with no token by which peft could find the text")
    return token


@naming_keys()
def _base(checkpoint: Checkpoint, options: Sequence[str]) -> VlmBackbone:
    """As it is loaded, and not yet frozen."""
    for option in options:
        if option.partition("=")[0] not in _CHANGEABLE:
            raise UserError(f"an export can change only {', '.join(_CHANGEABLE)}, not '{option}'")
    stored = checkpoint.project()
    changes = as_dict(Project.open(stored, options, all_schemas).chosen).get("model", {})
    settings: Any = parse_backbone(stored["model"] | changes)
    trained = checkpoint.metadata.run.backbone
    backbone = VlmBackbone(at_revisions(VlmBackbone, settings, trained.revisions if trained else {}))
    if backbone.hash_weights() != checkpoint.metadata.backbone_fingerprint:
        raise UserError(f"{checkpoint.folder} was trained on other backbone weights than {settings.pretrained}")
    return backbone


def _quantization(backbone: VlmBackbone, precision: str) -> dict[str, Any]:
    """For `BitsAndBytesConfig`, which would also take the image encoder and the projector."""
    linear = (name for name, module in backbone.named_modules() if isinstance(module, nn.Linear))
    others = [backbone.stored_name(name) for name in linear if name not in backbone.linear_layers]
    return STOCK_SETTINGS | {"bnb_4bit_compute_dtype": precision, "llm_int8_skip_modules": others}


def _merged(backbone: VlmBackbone, adapter: str, dtype: torch.dtype) -> Any:
    """An adapter that was learned on 4-bit weights is added to those, since it has learned their rounding too.

    The sum is in fp32: in bf16, most of a small update would round back to the weight that it was added to.
    """
    model = backbone.stock.to(dtype)
    for layer in map(backbone.get_submodule, backbone.linear_layers if backbone.settings.load_in_4bit else ()):
        layer.weight = nn.Parameter(rounded(layer, dtype))
    with without_needless_bitsandbytes():
        return PeftModel.from_pretrained(model.float(), adapter, torch_device="cpu").merge_and_unload()
