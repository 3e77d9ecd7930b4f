"""The `model` section, checked: which backbone and method, and their settings."""

from dataclasses import asdict, dataclass
from typing import Any

from lavis_cl.backbones.base import Backbone, BackboneSettings
from lavis_cl.backbones.weights import check_exists
from lavis_cl.errors import UserError
from lavis_cl.methods.base import Method
from lavis_cl.methods.registry import parse_method
from lavis_cl.plugins import import_file
from lavis_cl.settings import parse_settings

DEFAULT_METHOD = "dual_moe"
CODE_KEYS = ("method_file", "backbone_file")
_OWN_KEYS = ("arch", "model_type", "method", "checkpoint", *CODE_KEYS)  # the other keys are the backbone's


@dataclass
class ModelSettings:
    arch: str
    model_type: str
    backbone: BackboneSettings
    method_name: str
    method_class: type[Method]
    method: Any

    def as_section(self) -> dict[str, Any]:
        """With every default, and without the `CODE_KEYS`: no stored file may name code to run."""
        method = {"name": self.method_name, **asdict(self.method)}
        return {"arch": self.arch, "model_type": self.model_type, **asdict(self.backbone), "method": method}


def parse_model(section: dict[str, Any], backbone_class: type[Backbone]) -> ModelSettings:
    """Checks the section and its local files, and loads no weights."""
    method = section.get("method", {})
    if not isinstance(method, dict):
        raise UserError(f"model.method is a section; write model.method.name={method}")
    method = {"name": DEFAULT_METHOD} | method
    backbone = parse_settings(backbone_class.Settings, section, "model", other_keys=_OWN_KEYS)
    for key, source in backbone_class.weight_sources(backbone).items():
        check_exists(key, source)
    import_file("method_file", section.get("method_file"))
    return ModelSettings(section["arch"], section["model_type"], backbone, method["name"], *parse_method(method))
