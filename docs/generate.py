"""A hook for MkDocs that fills the reference pages from the source.

In those pages, a line such as `[settings of RunSettings](../../lavis_cl/config/run.py)` is a link in the repository. In
the site, it is replaced by what the function `settings` below makes of that class.
"""

import argparse
import ast
import dataclasses
import importlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_type_hints

import yaml

from lavis_cl.backbones.base import BackboneSettings
from lavis_cl.catalogue import catalogue, project_files
from lavis_cl.commands.arguments import COMMANDS, example, make_parser
from lavis_cl.commands.descriptions import (
    about_benchmark,
    about_method,
    about_project,
    opening_comment,
    without_summary,
)
from lavis_cl.config.roles import annotations, declared_roles, role_of
from lavis_cl.config.settings import REQUIRED, Choices, as_plain, defaults_of, meanings
from lavis_cl.datasets.benchmarks import BENCHMARKS
from lavis_cl.datasets.settings import FolderSettings
from lavis_cl.methods.registry import PRESETS, parse_method
from lavis_cl.metrics.scorers import CORRECTED

CHECKOUT = Path(__file__).parents[1]
_LINK = re.compile(r"^\[(\w+)(?: of (\w+))?\]\(\.\./\.\./(\S+)\)$", re.MULTILINE)
_LISTED_ONCE = (BackboneSettings, FolderSettings)  # a subclass's table leaves their keys out
_MOST_CHOICES = 6  # that a table lists


def on_page_markdown(markdown: str, **_: Any) -> str:
    def generated(link: re.Match[str]) -> str:
        kind, name, path = link.groups()
        if not (CHECKOUT / path).exists():
            raise FileNotFoundError(path)
        return _MAKERS[kind](CHECKOUT / path, name)

    return _LINK.sub(generated, markdown)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _imported(file: Path, name: str) -> Any:
    module = ".".join(file.relative_to(CHECKOUT).with_suffix("").parts)
    return getattr(importlib.import_module(module), name)


def docstring(file: Path, _: str) -> str:
    """It is read and not imported, so the module may be of the other stack."""
    return ast.get_docstring(ast.parse(file.read_bytes())) or ""


def details(file: Path, name: str) -> str:
    return without_summary(docstring(file, name))


def limits(file: Path, _: str) -> str:
    constants = re.findall(r"^(\w+) = .*  # (.*)$", file.read_text("utf-8"), re.MULTILINE)
    values = [(_imported(file, name), comment) for name, comment in constants]
    rows = [(comment, f"{value:,}" if isinstance(value, int) else ", ".join(value)) for value, comment in values]
    return _table(["What", "Limit"], rows)


def fields(file: Path, name: str) -> str:
    schema = _imported(file, name)
    keys = getattr(schema, "model_fields", None) or get_type_hints(schema)
    meaning = meanings(schema)
    return _table(["Field", "Holds"], [(f"`{key}`", meaning[key]) for key in keys])


def version(file: Path, _: str) -> str:
    return f"The format's version is {_imported(file, 'FORMAT_VERSION')}."


def settings(file: Path, name: str) -> str:
    schema = _imported(file, name)
    return _settings_table(schema, defaults_of(schema))


def _settings_table(schema: type, defaults: Mapping[str, Any]) -> str:
    shared = {base for listed in _LISTED_ONCE if listed is not schema for base in listed.__mro__}
    own = {key for base in schema.__mro__ if base not in shared for key in getattr(base, "__annotations__", {})}
    roles = declared_roles(schema, "section")
    rows = [
        (f"`{key}`", value, meaning, role_of(f"section.{key}", roles).name.lower())
        for key, value, meaning in _described(schema, {key: defaults[key] for key in defaults if key in own})
    ]
    return _table(["Key", "Default", "Meaning", "Role"], rows) if rows else ""


def _described(schema: type, values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Each dotted key, with its value and its meaning."""
    types, meaning = get_type_hints(schema), meanings(schema)
    for key, value in values.items():
        if dataclasses.is_dataclass(types[key]):
            yield prefix + key, "", meaning[key]
            yield from _described(types[key], value, f"{prefix}{key}.")
        else:
            yield prefix + key, _shown(value), meaning[key] + _choices(annotations(schema)[key])


def _choices(rules: Iterable[Any]) -> str:
    for rule in rules:
        check = getattr(rule, "func", None)
        if isinstance(check, Choices) and len(check.values) <= _MOST_CHOICES:
            return f" Choices: {', '.join(f'`{value}`' for value in check.values)}."
    return ""


def _shown(value: Any) -> str:
    if value == REQUIRED:
        return "Required"
    return f"`{value}`" if value and isinstance(value, str) else f"`{json.dumps(value)}`"


def commands(*_: Any) -> str:
    (parsers,) = (action.choices for action in make_parser()._actions if isinstance(action.choices, dict))
    sections = []
    for name, (summary, _arguments) in COMMANDS.items():
        flags = [(f"`{_flag(action)}`", action.help) for action in parsers[name]._actions if action.dest != "help"]
        sections += [f"## {name}", f"{summary[0].upper()}{summary[1:]}.", f"```bash\n{example(name)}\n```"]
        sections.append(_table(["Argument", "Meaning"], flags))
    return "\n\n".join(sections)


def _flag(action: argparse.Action) -> str:
    if not action.option_strings:
        return str(action.metavar or action.dest.upper())
    return argparse.HelpFormatter("")._format_action_invocation(action)


def methods(*_: Any) -> str:
    listed = catalogue()["methods"]
    rows = [(f"[`{name}`](#{name})", title, line) for name, (title, line) in listed.items()]
    sections = [_table(["Name", "In reports", "Idea"], rows)]
    for name in listed:
        if preset := PRESETS.get(name):
            fixed = " ".join(f"{key}={value}" for key, value in preset.settings.items())
            sections += [f"## {name}", f"This is [`{preset.of}`](#{preset.of}) with `{fixed}`."]
            continue
        method, defaults = parse_method({"name": name})
        sections += [f"## {name}", *about_method(method)]
        sections.append(_settings_table(method.Settings, as_plain(defaults)))
    return "\n\n".join(sections)


def benchmarks(*_: Any) -> str:
    sections = []
    for name in catalogue()["benchmarks"]:
        reader = BENCHMARKS[name]
        sections += [f"## {name}", *about_benchmark(reader)]
        sections.append(_settings_table(reader.Settings, defaults_of(reader.Settings)))
    return "\n\n".join(sections)


def types(folder: Path, arch: str) -> str:
    rows = []
    for file in sorted(folder.glob(f"{arch.removesuffix('_cl')}_*.yaml")):
        model = yaml.safe_load(file.read_bytes())["model"]
        weights = str(model.get("pretrained") or "").replace(REQUIRED, "")
        remark = opening_comment(file) or model.get("note", "")
        others = {key: value for key, value in model.items() if key not in ("arch", "model_type", "pretrained", "note")}
        sets = ", ".join(f"`{key}`: {_shown(value)}" for key, value in others.items())
        rows.append((f"`{model['model_type']}`", f"`{weights}` {remark}" if weights else remark, sets))
    return _table([f"`model_type` of `{arch}`", "Weights", "It also sets"], rows)


def projects(*_: Any) -> str:
    rows = [(f"`{name}`", *about_project(path)) for name, path in project_files().items()]
    return _table(["Project", "Stack", "What it is"], rows)


def scorers(*_: Any) -> str:
    rows = [
        (f"`{name}`", text, f"`{CORRECTED[name]}`" if name in CORRECTED else "")
        for name, text in catalogue()["scorers"].items()
    ]
    return _table(["Scorer", "When an answer is right", "Corrected by"], rows)


_OF_ONE_FILE = (docstring, details, limits, fields, version, settings)
_OF_ALL_THAT_SHIPS = (commands, methods, benchmarks, types, projects, scorers)
_MAKERS: dict[str, Callable[[Path, str], str]] = {maker.__name__: maker for maker in _OF_ONE_FILE + _OF_ALL_THAT_SHIPS}
