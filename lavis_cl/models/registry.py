"""Makes a backbone a model in LAVIS's registry."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import yaml
from lavis.common.registry import registry
from lavis.models import model_zoo

from lavis_cl.backbones.base import Backbone
from lavis_cl.errors import UserError, unknown
from lavis_cl.models.native import NativeModel

B = TypeVar("B", bound=type[Backbone])
MODELS: dict[str, type[NativeModel]] = {}
_CONFIGS = Path(__file__).parents[1] / "configs/models"


def register_backbone(arch: str) -> Callable[[B], B]:
    """Makes a backbone available as `model.arch`. Its one model type, `default`, has the defaults of its `Settings`."""

    def register(backbone: B) -> B:
        section = {"arch": arch, "model_type": "default", "image_size": backbone.Settings.image_size}
        _register(arch, backbone, {"default": yaml.safe_dump({"model": section})})
        return backbone

    return register


def register_shipped(family: str, backbone: type[Backbone]) -> None:
    """With a model type for each of the family's files."""
    files = {path.stem.removeprefix(f"{family}_"): path for path in sorted(_CONFIGS.glob(f"{family}_*.yaml"))}
    _register(f"{family}_cl", backbone, {model_type: path.read_text("utf-8") for model_type, path in files.items()})


def _register(arch: str, backbone: type[Backbone], defaults: dict[str, str]) -> None:
    if registry.get_model_class(arch):
        raise UserError(f"a model named '{arch}' is registered already; choose another name")
    preprocess = (_CONFIGS / "preprocess.yaml").read_text("utf-8")
    types = {model_type: f"{text}\n{preprocess}" for model_type, text in defaults.items()}
    MODELS[arch] = type(arch, (NativeModel,), {"BACKBONE": backbone, "PRETRAINED_MODEL_CONFIG_DICT": types})
    registry.register_model(arch)(MODELS[arch])
    model_zoo.model_zoo[arch] = list(types)  # LAVIS fills it once, when it is imported


def model_class(arch: object) -> type[NativeModel]:
    if str(arch) not in MODELS:
        raise UserError(f"{unknown('model.arch', arch, MODELS)} (a backbone of your own needs model.backbone_file)")
    return MODELS[str(arch)]
