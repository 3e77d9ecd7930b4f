"""`lavis-cl list`: what there is to choose from, and with a name, that one's settings."""

import textwrap
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, get_type_hints

import yaml
from tabulate import tabulate

from lavis_cl.catalogue import catalogue, project_files, project_name
from lavis_cl.commands import say
from lavis_cl.commands.descriptions import about_benchmark, about_method, about_project
from lavis_cl.config.run import RunSettings
from lavis_cl.config.settings import as_plain, defaults_of, meanings, with_defaults
from lavis_cl.errors import unknown

_STACKS = "The LAVIS stack is Python 3.10 or 3.11, and the current stack is 3.12 or later."
_MORE = (
    "`lavis-cl list NAME` shows the settings of one of these, and `list run` those of a run.\n"
    "`list published` shows the papers' figures."
)


def run(args: Namespace) -> None:
    say(_settings(args.name) if args.name else _everything())


def _everything() -> str:
    listed = catalogue()
    sections = {
        "Methods (model.method.name)": [(name, "both", line) for name, (_, line) in listed["methods"].items()],
        "Backbones (model.arch)": [(name, stack, line) for name, (_, line, stack) in listed["backbones"].items()],
        "Benchmarks (datasets)": [(name, "both", line) for name, (_, line) in listed["benchmarks"].items()],
        "Project files": [(name, *about_project(path)) for name, path in project_files().items()],
    }
    tables = (tabulate(rows, [title, "Stack", ""], "plain") for title, rows in sections.items())
    return "\n\n".join([*tables, f"{_STACKS}\n{_MORE}"])


def _settings(name: str) -> str:
    """VQACL is both a method and a benchmark, so a name can have several."""
    if name == "run":
        return "run:\n" + described(RunSettings, defaults_of(RunSettings), "  ")
    if name == "published":
        return _published()
    if project := project_files().get(project_name(name)):
        return project.read_text("utf-8")
    makers = {"methods": _method, "backbones": _backbone, "benchmarks": _benchmark}
    if not (kinds := [kind for kind in makers if name in catalogue()[kind]]):
        raise unknown("name", name, [*project_files(), *(known for kind in makers for known in catalogue()[kind])])
    return "\n".join(makers[kind](name) for kind in kinds)


def _comment(*paragraphs: str) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in "\n\n".join(paragraphs).splitlines())


def _published() -> str:
    from lavis_cl.reports.markup import to_markdown
    from lavis_cl.reports.published import as_printed

    return "\n".join(["These are the papers' own figures. None was measured by us.\n", *map(to_markdown, as_printed())])


def _method(name: str) -> str:
    from lavis_cl.methods.registry import parse_method

    method, settings = parse_method({"name": name})
    keys = described(method.Settings, {"name": name} | as_plain(settings), "    ")
    return _comment(*about_method(method)) + f"model:\n  method:\n{keys}"


def _backbone(name: str) -> str:
    from lavis_cl.models.registry import find_architecture

    found = find_architecture(name)
    schema, first = found.backbone.Settings, next(iter(found.model_types))
    section = with_defaults(schema, yaml.safe_load(found.defaults(first))["model"])
    title = f"These are the defaults of the first of its model types: {', '.join(found.model_types)}."
    return _comment(f"{catalogue()['backbones'][name][1]}.", title) + f"model:\n{described(schema, section, '  ')}"


def _benchmark(name: str) -> str:
    from lavis_cl.datasets.benchmarks import BENCHMARKS

    reader = BENCHMARKS[name]
    keys = described(reader.Settings, defaults_of(reader.Settings), "    ")
    return _comment(*about_benchmark(reader)) + f"datasets:\n  {name}:\n{keys}"


def described(schema: type, values: Mapping[str, Any], indent: str) -> str:
    """As YAML, with each key's meaning in a comment above it."""
    lines, meaning, types = [], meanings(schema), get_type_hints(schema)
    for key, value in values.items():
        lines += [f"{indent}# {line}\n" for line in textwrap.wrap(meaning.get(key, ""), 110)]
        if is_dataclass(types.get(key)):
            lines.append(f"{indent}{key}:\n{described(types[key], value, indent + '  ')}")
        else:
            lines.append(textwrap.indent(yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True), indent))
    return "".join(lines)
