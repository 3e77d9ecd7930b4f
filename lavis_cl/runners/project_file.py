"""Reads a project's YAML file and applies `--options` to it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_type_hints

import yaml
from lavis.common.registry import registry
from omegaconf import DictConfig, OmegaConf

from lavis_cl.datasets.base import ContinualBuilder
from lavis_cl.errors import UserError, unknown
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.models.continual import DEFAULT_METHOD, ContinualModel
from lavis_cl.runners.settings import RunSettings

_SECTIONS = ("model", "datasets", "run")


def registered(kind: str, base: type) -> dict[str, Any]:
    """The models or builders in LAVIS's registry that are ours."""
    return {name: cls for name, cls in registry.mapping[f"{kind}_name_mapping"].items() if issubclass(cls, base)}


def read_project(path: Path, options: Sequence[str]) -> DictConfig:
    """The file with the options applied, before any defaults."""
    try:
        project = OmegaConf.load(path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {error}") from None
    chosen = _parse_options(options)
    for config in (project, chosen):
        if not isinstance(config, DictConfig) or not all(isinstance(part, DictConfig) for part in config.values()):
            raise UserError(f"every key must be inside one of the sections {', '.join(_SECTIONS)}")
        for section in config:
            if section not in _SECTIONS:
                raise unknown("section", section, _SECTIONS)
    if missing := [section for section in _SECTIONS if section not in project]:
        raise UserError(f"{path} has no '{missing[0]}' section")
    for name in chosen.get("datasets", {}):
        if name not in project.datasets:
            raise UserError(f"unknown key 'datasets.{name}'; {path} uses {', '.join(project.datasets)}")

    if location := OmegaConf.select(chosen, "model.checkpoint") or project.model.get("checkpoint"):
        checkpoint = Checkpoint.find(Path(location).expanduser())
        project.model.method = checkpoint.about["model"]["method"]
        project.run.output_dir = str(checkpoint.run_folder)
    in_file = OmegaConf.select(project, "model.method.name", default=DEFAULT_METHOD)
    # The settings beside a method's name are that method's own, so choosing another method drops them.
    if OmegaConf.select(chosen, "model.method.name") not in (None, in_file):
        project.model.method = {}
    return DictConfig(OmegaConf.merge(project, chosen))


def _parse_options(options: Sequence[str]) -> DictConfig:
    """Values are YAML, as in LAVIS, except for keys that hold text: a path such as `runs/1.10 #2` stays as typed."""
    schemas = [RunSettings, *(builder.Settings for builder in registered("builder", ContinualBuilder).values())]
    schemas += [model.BACKBONE.Settings for model in registered("model", ContinualModel).values()]
    text_keys = {key for s in schemas for key, hint in get_type_hints(s).items() if hint in (str, str | None)}
    chosen = OmegaConf.create()
    for option in options:
        key, equals, value = option.partition("=")
        if not equals:
            raise UserError(f"--options takes key=value, not '{option}'")
        try:
            if key.rpartition(".")[2] in {*text_keys, "checkpoint", "method_file"} and value != "null":
                OmegaConf.update(chosen, key, value)
            else:
                chosen.merge_with_dotlist([option])
        except yaml.YAMLError:
            raise UserError(f"cannot read the value of '{option}'; write a list as [a,b]") from None
    return chosen
