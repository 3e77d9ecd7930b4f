"""LAVIS's image and text processors, as a configuration names them."""

import inspect
from collections.abc import Mapping
from typing import Any

from lavis.common.registry import registry
from omegaconf import OmegaConf

from lavis_cl.errors import UserError, unknown

MODES = ("train", "eval")


def build_processor(section: Mapping[str, Any]) -> Any:
    return registry.get_processor_class(section["name"]).from_config(OmegaConf.create(dict(section)))


def image_processors(chosen: Mapping[str, Any], image_size: int, key: str) -> dict[str, dict[str, Any]]:
    """The section for each of `MODES`: a plain resize, unless `chosen`, a data set's `key`, names another."""
    processors: dict[str, Any] = {mode: {"name": "blip_image_eval", "image_size": image_size} for mode in MODES}
    for mode, changes in chosen.items():
        if mode not in MODES:
            raise unknown("key", mode, MODES, prefix=f"{key}.")
        if not isinstance(changes, dict):
            raise UserError(f"{key}.{mode} is a section; write {key}.{mode}.name={changes}")
        processors[mode] |= changes
        if (processor := registry.get_processor_class(processors[mode]["name"])) is None:
            raise unknown("processor", changes["name"], registry.list_processors())
        known = ["name", *inspect.signature(processor).parameters]
        if "image_size" not in known:
            raise UserError(f"{key}.{mode}.name: '{processors[mode]['name']}' is not an image processor")
        if stray := changes.keys() - known:
            raise unknown("key", min(stray), known, prefix=f"{key}.{mode}.")
        if processors[mode]["image_size"] != image_size:
            raise UserError(f"{key}.{mode}.image_size follows from model.image_size; set that instead")
    return processors
