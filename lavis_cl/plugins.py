"""Users' Python files, which register methods and backbones."""

import hashlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from lavis_cl.errors import UserError

_MODULE = "lavis_cl_plugin_"  # followed by the SHA-256 of the file


def import_file(key: str, location: Any) -> None:
    """Runs the file that `model.<key>` names, if any, once. An error in it keeps its traceback for its author."""
    if not location:
        return
    path = Path(str(location)).expanduser()
    if not path.is_file():
        raise UserError(f"model.{key}: {path} is not a file")
    name = _MODULE + hashlib.sha256(path.read_bytes()).hexdigest()
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(path))
        spec: Any = importlib.util.spec_from_loader(name, loader)
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up there
        loader.exec_module(sys.modules[name])


def file_sha256(defined: type) -> str | None:
    """Of the user's file that defines the class."""
    return defined.__module__.removeprefix(_MODULE) if defined.__module__.startswith(_MODULE) else None
