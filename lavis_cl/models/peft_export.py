"""One adapter of a checkpoint, as a folder that peft loads, with all else that the run's answers depend on."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from peft.utils import SAFETENSORS_WEIGHTS_NAME

from lavis_cl.backbones.adapters import LoraSettings
from lavis_cl.backbones.base import ADJUSTABLE, Decoding
from lavis_cl.backbones.weights import is_weight_file, locate
from lavis_cl.errors import UserError, unknown
from lavis_cl.files import replacing, tensor_bytes, write_json
from lavis_cl.methods.dual_moe import VQG_PROMPT, DualMoE, vqa, vqg
from lavis_cl.methods.registry import METHODS
from lavis_cl.methods.vanilla import Vanilla
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.models.registry import model_class

NAMINGS = ("lavis", "transformers")
FORMAT_VERSION = 1  # of inference.json
logger = logging.getLogger(__name__)

_TEMPLATES = Path(__file__).parents[1] / "assets/export"
_FAMILIES = {"blip_vqa_cl": "blip", "blip2_t5_cl": "t5", "blip2_opt_cl": "opt"}
_SOURCE_KEYS = ("pretrained", "tokenizer", "vit_weights", "t5_model", "opt_model")
# The defaults of `blip_image_eval`.
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_BICUBIC = 3  # Pillow's number for it

# The only sizes that LAVIS's BLIP-2 classes build.
_BLIP2_SIZES: dict[str, Any] = {
    "vit_config": {"patch_size": 14, "embed_dim": 1408, "depth": 39, "num_heads": 16, "mlp_ratio": 4.3637},
    "qformer_config": {},
}
_RELEASED = "https://storage.googleapis.com/sfr-vision-language-research/LAVIS/models/BLIP2/"
_VIT_G = f"{_RELEASED}eva_vit_g.pth"
# LAVIS's Q-Former, ViT and language model -> the Hugging Face checkpoint that was converted from them.
_CONVERSIONS = {
    (f"{_RELEASED}blip2_pretrained_flant5xl.pth", _VIT_G, "google/flan-t5-xl"): "Salesforce/blip2-flan-t5-xl",
    (f"{_RELEASED}blip2_pretrained_opt2.7b.pth", _VIT_G, "facebook/opt-2.7b"): "Salesforce/blip2-opt-2.7b",
}
# BLIP's settings that the shapes of its weights leave open, with LAVIS's defaults. A run never reads config.json.
_BLIP_TEXT = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_act": "gelu", "layer_norm_eps": 1e-12}
_BLIP_VIT = {"depth": 12, "num_heads": 12}


@dataclass(frozen=True)
class _Choice:
    """An adapter, and how its method uses it."""

    adapter: str
    prompt: str
    decoding: dict[str, Any]
    is_whole: bool  # nothing else that the method learned shapes the output
    task: str | None = None  # whose expert it belongs to
    writes: bool = False


@dataclass(frozen=True)
class _BaseModel:
    """A model of a stock library that has the run's weights."""

    library: str
    source: str
    config_changes: dict[str, dict[str, Any]] = field(default_factory=dict)
    is_converted: bool = False  # by its makers, from the files that the run read


def export_adapter(run: Path, name: str | None, out: Path, writer: bool = False, names: str = "lavis") -> None:
    """`name` is a task, for its expert's adapter that answers or with `writer` writes, or else an adapter's own name.
    By default it is the one that the method answers with. `names` says in whose model the layers are to be found."""
    checkpoint = Checkpoint.find(run)
    if not (adapters := checkpoint.adapters()):
        raise UserError(f"{checkpoint.folder} holds no LoRA adapter: its method's layers are of another kind")
    choice = _choose(checkpoint, adapters, name, writer)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already; choose another --out")

    model, tensors = checkpoint.about["model"], adapters[choice.adapter]
    if names == "transformers":
        rename = model_class(model["arch"]).BACKBONE.transformers_name
        tensors = {rename(key): tensor for key, tensor in tensors.items()}
    backbone = _backbone(model)
    bases = _base_models(backbone)
    base, preprocessor = bases.get(names), _preprocessor(checkpoint.image_processor)
    obstacle = None if base else f"needs_{next(iter(bases))}" if bases else "weights"
    obstacle = obstacle if preprocessor else "processor"

    config = LoraSettings(**model["lora"]).for_peft(sorted({key.rsplit(".", 2)[0] for key in tensors}))
    config.inference_mode = True
    config.base_model_name_or_path = base.source if base else None
    inference = {
        "format_version": FORMAT_VERSION,
        "method": model["method"]["name"],
        "adapter": choice.adapter,
        "task": choice.task,
        "writes_questions": choice.writes,
        "names": names,
        "backbone": backbone,
        "config_changes": base.config_changes if base else {},
        "image_processor": checkpoint.image_processor,
        "prompt": choice.prompt,
        "question_cleaning": model["question_cleaning"],
        "max_text_tokens": model["max_text_tokens"],
        "generate": Decoding(**choice.decoding).options(),
        "answer_styles": checkpoint.styles,
    }
    readme = _readme(choice, base, obstacle, _FAMILIES.get(model["arch"]), names, bool(checkpoint.styles))
    with replacing(out.resolve()) as folder:
        config.save_pretrained(folder)
        weights = tensor_bytes({f"base_model.model.{key}": tensor for key, tensor in tensors.items()})
        (folder / SAFETENSORS_WEIGHTS_NAME).write_bytes(weights)
        write_json(folder / "inference.json", inference)
        if preprocessor:
            write_json(folder / "preprocessor_config.json", preprocessor)
        (folder / "README.md").write_text(readme, "utf-8")
    if not choice.is_whole:
        logger.warning(
            "The method does not answer with '%s' alone, so the run's scores do not hold for it.", choice.adapter
        )
    if obstacle:
        logger.warning("No stock code gives this run's answers under these names; %s says why.", out / "README.md")


def _choose(checkpoint: Checkpoint, adapters: Collection[str], name: str | None, writer: bool) -> _Choice:
    """All that the export knows about particular methods."""
    model = checkpoint.about["model"]
    method = METHODS.get(model["method"]["name"])
    role = vqg if writer else vqa
    experts = {task: role(index) for index, task in enumerate(checkpoint.tasks) if role(index) in adapters}
    answering = method.answers_with if method and issubclass(method, Vanilla) else None
    if not (name := name or answering):
        raise UserError(f"name what to export: {', '.join(experts or adapters)}")
    if name not in experts and (writer or name not in adapters):
        raise unknown("expert", name, experts) if experts else unknown("adapter", name, adapters)

    adapter = experts.get(name, name)
    for index, task in enumerate(checkpoint.tasks):
        if adapter == vqa(index):
            is_whole = method is not None and method.answer_as is DualMoE.answer_as
            return _Choice(adapter, model["prompt"], model["decoding"], is_whole, task)
        if adapter == vqg(index) and (decoding := model["method"].get("question_decoding")):
            is_whole = method is not None and method.write_as is DualMoE.write_as
            return _Choice(adapter, VQG_PROMPT, decoding, is_whole, task, writes=True)
    is_whole = method is not None and adapter == answering and method.answer is Vanilla.answer
    return _Choice(adapter, model["prompt"], model["decoding"], is_whole)


def _backbone(model: dict[str, Any]) -> dict[str, Any]:
    """The settings that the frozen model is built from, with paths that hold in any working directory."""
    backbone = {key: value for key, value in model.items() if key not in {"method", *ADJUSTABLE}}
    for key in _SOURCE_KEYS if model["arch"] in _FAMILIES else ():
        if source := backbone.get(key):
            path = Path(locate(source))
            backbone[key] = str(path.absolute()) if path.exists() else locate(source)
    return backbone


def _base_models(backbone: dict[str, Any]) -> dict[str, _BaseModel]:
    """By the naming under which the adapter fits them."""
    family = _FAMILIES.get(backbone["arch"])
    if family is None or backbone.get("random_weights"):
        return {}
    source = backbone["pretrained"]
    if not is_weight_file(source):
        if Path(source).is_dir() and not (Path(source) / "config.json").is_file():
            return {}
        return _hub_blip(backbone) if family == "blip" else {"transformers": _BaseModel("transformers", source)}
    if any(backbone.get(key, "").endswith(".safetensors") for key in ("pretrained", "vit_weights")):
        return {}  # LAVIS reads pickles only
    if family == "blip":
        return {"lavis": _BaseModel("lavis", source)}
    if any(backbone[key] != sizes for key, sizes in _BLIP2_SIZES.items()):
        return {}
    found = {"lavis": _BaseModel("lavis", source)}
    if converted := _CONVERSIONS.get((source, backbone["vit_weights"], backbone[f"{family}_model"])):
        changes: dict[str, dict[str, Any]] = {"vision_config": {"layer_norm_eps": 1e-6}}
        if family == "t5":  # LAVIS runs it with the exact GELU, and the conversion with an approximation
            changes["text_config"] = {"dense_act_fn": "gelu"}
        found["transformers"] = _BaseModel("transformers", converted, changes, is_converted=True)
    return found


def _hub_blip(backbone: dict[str, Any]) -> dict[str, _BaseModel]:
    vit = _BLIP_VIT | backbone["vit_config"]
    # Transformers has no counterpart of the first two, and calls the image encoder's layers otherwise.
    if vit.get("qk_scale") or not vit.get("qkv_bias", True) or backbone.get("adapt_image_encoder"):
        return {}
    vision = {"num_hidden_layers": vit["depth"], "num_attention_heads": vit["num_heads"], "hidden_act": "gelu"}
    text = {key: backbone["med_config"].get(key, default) for key, default in _BLIP_TEXT.items()}
    base = _BaseModel("transformers", backbone["pretrained"], {"vision_config": vision, "text_config": text})
    return dict.fromkeys(NAMINGS, base)  # the text layers have the same names in both


def _preprocessor(section: dict[str, Any]) -> dict[str, Any] | None:
    """None for processors that crop: transformers rounds a crop's position otherwise, or has no such crop."""
    if section["name"] != "blip_image_eval":
        return None
    return {
        "image_processor_type": "BlipImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": {"height": section["image_size"], "width": section["image_size"]},
        "resample": _BICUBIC,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": _MEAN if section.get("mean") is None else section["mean"],
        "image_std": _STD if section.get("std") is None else section["std"],
    }


def _readme(
    choice: _Choice, base: _BaseModel | None, obstacle: str | None, family: str | None, names: str, is_styled: bool
) -> str:
    """The templates get flags and words of our own, and never the user's text."""
    templates = Environment(loader=FileSystemLoader(_TEMPLATES), undefined=StrictUndefined, trim_blocks=True)
    return templates.get_template("README.md.jinja").render(
        obstacle=obstacle,
        family=family,
        names=names,
        library=base and base.library,
        is_converted=base and base.is_converted,
        is_whole=choice.is_whole,
        is_expert=choice.task is not None,
        writes=choice.writes,
        is_styled=is_styled and not choice.writes,
    )
