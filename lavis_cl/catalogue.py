"""What the package offers, by the names that people use. Reading it loads no model."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

PROJECTS = Path(__file__).parent / "projects"


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    return yaml.safe_load((Path(__file__).parent / "assets/catalogue.yaml").read_bytes())


def paper_name(kind: str, name: str) -> str:
    """`kind` is a section of the catalogue. What a user has added keeps its own name."""
    return catalogue()[kind].get(name, [name])[0]


def project_files() -> dict[str, Path]:
    """By names such as `custom/smolvlm_cpu`."""
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(PROJECTS.glob("*/*.yaml"))}


def project_name(typed: str) -> str:
    return typed.removeprefix("projects/").removesuffix(".yaml")
