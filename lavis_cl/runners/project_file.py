"""Reads a project's YAML file and applies `--options` to it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import get_type_hints

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lavis_cl.datasets.base import continual_builders
from lavis_cl.errors import UserError, unknown
from lavis_cl.models.registry import MODELS
from lavis_cl.models.settings import CODE_KEYS
from lavis_cl.plugins import import_file
from lavis_cl.runners.settings import RunSettings

_SECTIONS = ("model", "datasets", "run")
_PATH_KEYS = ("checkpoint", "finetuned", "cache_root", *CODE_KEYS)  # beside those that a dataclass declares


@contextmanager
def naming_keys() -> Iterator[None]:
    """Turns OmegaConf's errors into one line that names the key."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'the configuration'}: {str(error).splitlines()[0]}") from None


def read_project(path: str | Path) -> DictConfig:
    """The file as it stands, before any options or defaults."""
    path = Path(path).expanduser()
    try:
        project = OmegaConf.load(path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {error}") from None
    _check_sections(project)
    if missing := [section for section in _SECTIONS if section not in project]:
        raise UserError(f"{path} has no '{missing[0]}' section")
    return DictConfig(project)


def read_options(project: DictConfig, options: Sequence[str]) -> DictConfig:
    """The options as sections. Imports `model.backbone_file` first, since it declares keys of its own."""
    named = _parse([option for option in options if option.startswith("model.backbone_file=")])
    import_file("backbone_file", OmegaConf.select(named or project, "model.backbone_file"))
    chosen = _parse(options)
    _check_sections(chosen)
    for name in chosen.get("datasets", {}):
        if name not in project.datasets:
            raise UserError(f"unknown key 'datasets.{name}'; this project uses {', '.join(project.datasets)}")
    return chosen


def refuse_options(options: Sequence[str], *keys: str) -> None:
    for key in {option.partition("=")[0] for option in options} & set(keys):
        raise UserError(f"{key} follows from the other arguments; leave it out")


def _check_sections(config: object) -> None:
    if not isinstance(config, DictConfig) or not all(isinstance(part, DictConfig) for part in config.values()):
        raise UserError(f"every key must be inside one of the sections {', '.join(_SECTIONS)}")
    for section in config:
        if section not in _SECTIONS:
            raise unknown("section", section, _SECTIONS)


def _parse(options: Sequence[str]) -> DictConfig:
    """Values are YAML, as in LAVIS, except for keys that hold text: a path such as `runs/1.10 #2` stays as typed."""
    schemas = [RunSettings, *(builder.Settings for builder in continual_builders().values())]
    schemas += [model.BACKBONE.Settings for model in MODELS.values()]
    text_keys = {key for s in schemas for key, hint in get_type_hints(s).items() if hint in (str, str | None)}
    chosen = OmegaConf.create()
    for option in options:
        key, equals, value = option.partition("=")
        if not equals:
            raise UserError(f"--options takes key=value, not '{option}'")
        try:
            if key.rpartition(".")[2] in {*text_keys, *_PATH_KEYS} and value != "null":
                OmegaConf.update(chosen, key, value)
            else:
                chosen.merge_with_dotlist([option])
        except yaml.YAMLError:
            raise UserError(f"cannot read the value of '{option}'; write a list as [a,b]") from None
    return chosen
