"""What the source says of a method, a benchmark or a project file, for `lavis-cl list` and the manual."""

import inspect
import re
import sys
from itertools import takewhile
from pathlib import Path

import yaml

from lavis_cl.catalogue import catalogue


def about_method(method: type) -> list[str]:
    return _descriptions(method, "lavis_cl.methods.parts")


def about_benchmark(reader: type) -> list[str]:
    return _descriptions(reader, "lavis_cl.datasets.benchmarks")


def _descriptions(defined: type, package: str) -> list[str]:
    """The docstring of its module, and then the details of the modules in `package` that its base classes come from."""
    shared = [base.__module__ for base in defined.__mro__ if base.__module__.startswith(f"{package}.")]
    own, *others = (inspect.getdoc(sys.modules[name]) or "" for name in dict.fromkeys([defined.__module__, *shared]))
    return [own, *filter(None, map(without_summary, others))]


def without_summary(docstring: str) -> str:
    """The first paragraph names a module's job, which matters only to a reader of the code."""
    return docstring.partition("\n\n")[2]


def opening_comment(file: Path) -> str:
    lines = takewhile(lambda line: line.startswith("#"), file.read_text("utf-8").splitlines())
    return " ".join(line[1:].strip() for line in lines)


def about_project(project: Path) -> tuple[str, str]:
    """Its stack, and the first sentence of its opening comment."""
    arch = yaml.safe_load(project.read_bytes()).get("model", {}).get("arch")
    stack = "LAVIS" if project.parent.name == "lavis" else catalogue()["backbones"][arch][2]
    return stack, re.split(r"\.(?: |$)", opening_comment(project))[0]
