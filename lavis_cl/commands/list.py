"""`lavis-cl list`: what there is to choose from, and with a name, that one's settings."""

import re
from argparse import Namespace
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path

import yaml
from omegaconf import OmegaConf
from tabulate import tabulate

from lavis_cl.catalogue import catalogue, project_files, project_name
from lavis_cl.commands import say
from lavis_cl.errors import unknown

_STACKS = "The LAVIS stack is Python 3.10 or 3.11, and the current stack is 3.12 or later."


def run(args: Namespace) -> None:
    say(_settings(args.name) if args.name else _everything())


def _everything() -> str:
    listed = catalogue()
    sections = {
        "Methods (model.method.name)": [(name, "both", line) for name, (_, line) in listed["methods"].items()],
        "Backbones (model.arch)": [(name, stack, line) for name, (_, line, stack) in listed["backbones"].items()],
        "Benchmarks (datasets)": [(name, "both", line) for name, (_, line) in listed["benchmarks"].items()],
        "Project files": [(name, *_about(path)) for name, path in project_files().items()],
    }
    tables = (tabulate(rows, [title, "Stack", ""], "plain") for title, rows in sections.items())
    return "\n\n".join([*tables, f"{_STACKS}\n`lavis-cl list NAME` shows the settings of one of these."])


def _about(project: Path) -> tuple[str, str]:
    """Its stack, and the first sentence of its opening comment."""
    text = project.read_text("utf-8")
    comment = " ".join(line[1:].strip() for line in takewhile(lambda line: line.startswith("#"), text.splitlines()))
    arch = yaml.safe_load(text).get("model", {}).get("arch")
    stack = "LAVIS" if project.parent.name == "lavis" else catalogue()["backbones"][arch][2]
    return stack, re.split(r"\.(?: |$)", comment)[0]


def _settings(name: str) -> str:
    """VQACL is both a method and a benchmark, so a name can have several."""
    if project := project_files().get(project_name(name)):
        return project.read_text("utf-8")
    makers = {"methods": _method, "backbones": _backbone, "benchmarks": _benchmark}
    if not (kinds := [kind for kind in makers if name in catalogue()[kind]]):
        raise unknown("name", name, [*project_files(), *(known for kind in makers for known in catalogue()[kind])])
    return "\n".join(f"# {catalogue()[kind][name][1]}.\n{makers[kind](name)}" for kind in kinds)


def _method(name: str) -> str:
    from lavis_cl.methods.registry import parse_method

    return OmegaConf.to_yaml({"model": {"method": {"name": name} | asdict(parse_method({"name": name})[1])}})


def _backbone(name: str) -> str:
    from lavis_cl.models.registry import find_architecture

    found = find_architecture(name)
    first = next(iter(found.model_types))
    section = OmegaConf.merge(
        OmegaConf.to_container(OmegaConf.structured(found.backbone.Settings)),
        yaml.safe_load(found.defaults(first))["model"],
    )
    return f"# The defaults of the first of its model types: {', '.join(found.model_types)}.\n" + OmegaConf.to_yaml(
        {"model": section}
    )


def _benchmark(name: str) -> str:
    from lavis_cl.datasets.registry import BUILDERS

    return OmegaConf.to_yaml(
        {"datasets": {name: OmegaConf.to_container(OmegaConf.structured(BUILDERS[name].Settings))}}
    )
