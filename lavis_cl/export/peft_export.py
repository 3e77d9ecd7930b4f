"""One adapter of a checkpoint, as a folder that peft loads, with all else that the run's answers depend on.

`--names lavis` is for LAVIS's `BlipVQA`, `Blip2T5` and `Blip2OPT`, and `--names transformers` for that library's
classes. The folder's README has loading code only if that library can load the run's own weights, and else says why
not. `inference.json` has the prompt, the decoding and the styles of disjoint answers. The exported code does not
remove those styles.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lavis_cl.config.inherited import refuse_addresses, withheld
from lavis_cl.datasets.processors import MEAN, RESIZE, STD, scoring_processor
from lavis_cl.errors import UserError
from lavis_cl.export.exported import Choice, choose, inference_settings, write_adapter, write_readme
from lavis_cl.export.stock import FAMILIES, backbone_settings, stock_models
from lavis_cl.methods.base import SHARED
from lavis_cl.models.registry import find_architecture
from lavis_cl.storage.checkpoint import Checkpoint
from lavis_cl.storage.export_folder import check_vacant, exporting
from lavis_cl.storage.files import write_json

logger = logging.getLogger(__name__)

_BICUBIC = 3  # Pillow's number for it


def export_adapter(
    run: Path,
    name: str | None,
    out: Path,
    writer: bool = False,
    names: str = "lavis",
    merge: bool = False,
    options: Sequence[str] = (),
) -> None:
    """`name` is a task, for its expert's adapter that answers or with `writer` writes, or else an adapter's own name.
    By default it is the one that the method answers with. `names` says in whose model the layers are to be found."""
    checkpoint = Checkpoint.find(run)
    adapters = {key: tensors for key, tensors in checkpoint.adapters().items() if any(".lora_" in k for k in tensors)}
    if not adapters:
        raise UserError(f"{checkpoint.folder} holds no LoRA adapter: its method or its backbone trains other weights")
    choice, arch = choose(checkpoint, adapters, name, writer), checkpoint.metadata.model["arch"]
    check_vacant(out)
    tensors = checkpoint.adapters().get(SHARED, {}) | adapters[choice.name]
    if arch == "hf_vlm_cl":
        find_architecture(arch)  # on the other stack, it says which Python to use
        from lavis_cl.export.vlm_export import export_vlm

        export_vlm(checkpoint, choice, tensors, out, merge, options)
    elif merge:
        raise UserError(f"--merge is for runs of hf_vlm_cl, and this is one of {arch}")
    else:
        _check_addresses(checkpoint, options)
        _export(checkpoint, choice, tensors, out, names)
    if not choice.is_whole:
        logger.warning(
            "The method does not answer with '%s' alone, so the run's scores do not hold for it.", choice.name
        )


def _check_addresses(checkpoint: Checkpoint, options: Sequence[str]) -> None:
    """The exported code downloads the base model. None is loaded here to compare with, so an option can only confirm
    an address, and cannot change it."""
    addresses = withheld(checkpoint.project()["model"], "model")
    for option in options:
        key, _, value = option.partition("=")
        if addresses.pop(key, None) != value:
            raise UserError(f"for this backbone, --options can only confirm a URL of the checkpoint, not '{option}'")
    refuse_addresses(addresses)


def _export(checkpoint: Checkpoint, choice: Choice, tensors: dict[str, Tensor], out: Path, names: str) -> None:
    model = checkpoint.metadata.model
    if names == "transformers":
        rename = find_architecture(model["arch"]).backbone.transformers_name
        tensors = {rename(key): tensor for key, tensor in tensors.items()}
    backbone = backbone_settings(model)
    bases = stock_models(backbone)
    base, preprocessor = bases.get(names), _preprocessor(scoring_processor(checkpoint))
    obstacle = None if base else f"needs_{next(iter(bases))}" if bases else "weights"
    obstacle = obstacle if preprocessor else "processor"
    inference = inference_settings(checkpoint, choice) | {
        "names": names,
        "backbone": backbone,
        "config_changes": base.config_changes if base else {},
        "image_processor": scoring_processor(checkpoint),
    }
    copied = ["text_decoder.cls"] if model.get("train_answer_head") else []
    if copied:  # one tensor has both names, and peft asks for each
        tensors["text_decoder.cls.predictions.decoder.bias"] = tensors["text_decoder.cls.predictions.bias"].clone()
    with exporting(out) as folder:
        write_adapter(folder, tensors, model["lora"], base.source if base else None, copied)
        write_json(folder / "inference.json", inference)
        if preprocessor:
            write_json(folder / "preprocessor_config.json", preprocessor)
        stock = {"library": base and base.library, "is_converted": base and base.is_converted}
        flags = {"obstacle": obstacle, "family": FAMILIES.get(model["arch"]), "names": names, **stock}
        write_readme(folder, "README.md.jinja", checkpoint, choice, **flags)
    if obstacle:
        logger.warning("No stock code gives this run's answers under these names; %s says why.", out / "README.md")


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
