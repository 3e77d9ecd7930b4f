"""One adapter of a checkpoint, as a folder that peft loads, with all else that the run's answers depend on."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from peft.utils import SAFETENSORS_WEIGHTS_NAME

from lavis_cl.backbones.adapters import LoraSettings
from lavis_cl.backbones.base import Decoding
from lavis_cl.datasets.processors import MEAN, RESIZE, STD, scoring_processor
from lavis_cl.errors import UserError, unknown
from lavis_cl.methods import Vanilla
from lavis_cl.methods.experts import Experts
from lavis_cl.methods.registry import METHODS
from lavis_cl.models.registry import find_architecture
from lavis_cl.models.stock import FAMILIES, StockModel, backbone_settings, stock_models
from lavis_cl.storage.checkpoint import Checkpoint
from lavis_cl.storage.files import replacing, write_json
from lavis_cl.storage.tensors import tensor_bytes

FORMAT_VERSION = 1  # of inference.json
logger = logging.getLogger(__name__)

_TEMPLATES = Path(__file__).parents[1] / "assets/export"
_BICUBIC = 3  # Pillow's number for it


@dataclass(frozen=True)
class _Choice:
    """An adapter, and how its method uses it."""

    adapter: str
    prompt: str
    decoding: dict[str, Any]
    is_whole: bool  # nothing else that the method learned shapes the output
    task: str | None = None  # whose expert it belongs to
    writes: bool = False


def export_adapter(run: Path, name: str | None, out: Path, writer: bool = False, names: str = "lavis") -> None:
    """`name` is a task, for its expert's adapter that answers or with `writer` writes, or else an adapter's own name.
    By default it is the one that the method answers with. `names` says in whose model the layers are to be found."""
    checkpoint = Checkpoint.find(run)
    if not (adapters := checkpoint.adapters()):
        raise UserError(f"{checkpoint.folder} holds no LoRA adapter: its method's layers are of another kind")
    choice = _choose(checkpoint, adapters, name, writer)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already; choose another --out")

    model, tensors = checkpoint.metadata.model, adapters[choice.adapter]
    if names == "transformers":
        rename = find_architecture(model["arch"]).backbone.transformers_name
        tensors = {rename(key): tensor for key, tensor in tensors.items()}
    backbone = backbone_settings(model)
    bases = stock_models(backbone)
    base, preprocessor = bases.get(names), _preprocessor(scoring_processor(checkpoint))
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
        "image_processor": scoring_processor(checkpoint),
        "prompt": choice.prompt,
        "question_cleaning": model["question_cleaning"],
        "max_text_tokens": model["max_text_tokens"],
        "generate": Decoding(**choice.decoding).options(),
        "answer_styles": checkpoint.styles,
    }
    readme = _readme(choice, base, obstacle, FAMILIES.get(model["arch"]), names, bool(checkpoint.styles))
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
    model = checkpoint.metadata.model
    method: Any = METHODS.get(model["method"]["name"])
    of_experts = {
        (task, writes): found
        for index, task in enumerate(checkpoint.tasks if method and issubclass(method, Experts) else ())
        for writes in (False, True)
        if (found := method.expert_adapter(index, writes, model))
    }
    experts = {task: found.name for (task, writes), found in of_experts.items() if writes == writer}
    answering = getattr(method, "answers_with", None)
    if not (name := name or answering):
        raise UserError(f"name what to export: {', '.join(experts or adapters)}")
    if name not in experts and (writer or name not in adapters):
        raise unknown("expert", name, experts) if experts else unknown("adapter", name, adapters)
    adapter = experts.get(name, name)
    for (task, writes), found in of_experts.items():
        if found.name == adapter:
            return _Choice(adapter, found.prompt, found.decoding, found.is_whole, task, writes)
    is_whole = adapter == answering and method.answer is Vanilla.answer
    return _Choice(adapter, model["prompt"], model["decoding"], is_whole)


def _preprocessor(section: dict[str, Any]) -> dict[str, Any] | None:
    """None for processors that crop: transformers rounds a crop's position otherwise, or has no such crop."""
    if section["name"] != RESIZE:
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
        "image_mean": MEAN if section.get("mean") is None else section["mean"],
        "image_std": STD if section.get("std") is None else section["std"],
    }


def _readme(
    choice: _Choice, base: StockModel | None, obstacle: str | None, family: str | None, names: str, is_styled: bool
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
