"""The methods by name: the package's own, and those in a user's file."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, TypeVar

from lavis_cl.errors import UserError, unknown
from lavis_cl.methods.base import Method, NoSettings
from lavis_cl.settings import parse_settings

M = TypeVar("M", bound=type[Method])
_USER_MODULE = "lavis_cl_method_"  # followed by the SHA-256 of the file
METHODS: dict[str, type[Method]] = {}


def register_method(name: str) -> Callable[[M], M]:
    """Makes a method available as `model.method.name`."""

    def register(method: M) -> M:
        if name in METHODS:
            raise UserError(f"a method named '{name}' is registered already; choose another name")
        METHODS[name] = method
        return method

    return register


def import_method_file(path: Path) -> None:
    """Runs a user's Python file, once. An error in it keeps its traceback, which its author needs."""
    path = path.expanduser()
    if not path.is_file():
        raise UserError(f"model.method_file: {path} is not a file")
    name = _USER_MODULE + hashlib.sha256(path.read_bytes()).hexdigest()
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(path))
        spec: Any = importlib.util.spec_from_loader(name, loader)
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up there
        loader.exec_module(sys.modules[name])


def file_sha256(method: type[Method]) -> str | None:
    """Of the user's file that defines the method."""
    return method.__module__.removeprefix(_USER_MODULE) if method.__module__.startswith(_USER_MODULE) else None


def parse_method(section: dict[str, Any]) -> tuple[type[Method], Any]:
    """The class and the checked settings that `model.method` names."""
    settings = dict(section)
    name = settings.pop("name")
    if str(name) not in METHODS:
        raise UserError(f"{unknown('method', name, METHODS)} (a method of your own needs model.method_file)")
    if settings and METHODS[name].Settings is NoSettings:
        raise UserError(f"unknown key 'model.method.{next(iter(settings))}'; {name} has no settings")
    return METHODS[name], parse_settings(METHODS[name].Settings, settings, "model.method")
