"""Checksums of the Python files that make a run: ours, the user's, and the user's modules which those import."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType

from lavis_cl.errors import USERS_MODULE

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = {Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib")}


def checksums(modules: Iterable[str]) -> dict[str, str]:
    """By name, of these modules and of all that they import, apart from installed libraries.

    Comments, docstrings and layout do not count.
    """
    found: dict[str, str] = {}
    seen, waiting = set(), list(modules)
    while waiting:
        name = waiting.pop()
        if name in seen or (path := _source_of(name)) is None:
            continue
        seen.add(name)
        checksum, imported = _examine(name, path, sys.modules.get(name))
        found[f"file {checksum}" if name.startswith(USERS_MODULE) else name] = checksum  # stored without its path
        waiting += imported
    return dict(sorted(found.items()))


def modules_of(*classes: type) -> list[str]:
    """Those that define the classes and their base classes."""
    return [base.__module__ for defined in classes for base in defined.__mro__]


def _source_of(name: str) -> Path | None:
    """`None` for a library, and for the modules of ours that only list all methods, backbones or benchmarks."""
    if name.partition(".")[0] == "lavis_cl":
        path = _PACKAGE.parent.joinpath(*name.split(".")).with_suffix(".py")
        return path if path.is_file() else None
    file = getattr(sys.modules[name], "__file__", None) if name in sys.modules else _not_yet_imported(name)
    if not file or not Path(file).is_file():
        return None
    if name.startswith(USERS_MODULE):
        return Path(file)
    is_library = any(folder in _LIBRARIES or folder.name.endswith("-packages") for folder in Path(file).parents)
    return Path(file) if file.endswith(".py") and not is_library else None


def _not_yet_imported(name: str) -> str | None:
    """The file of a module that a function imports later. Nothing is run to find it."""
    top, *inner = name.split(".")
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    if spec is None or not inner:
        return spec.origin if spec else None
    places = (Path(folder, *inner) for folder in spec.submodule_search_locations or ())
    files = (file for place in places for file in (place.with_suffix(".py"), place / "__init__.py"))
    return next((str(file) for file in files if file.is_file()), None)


@cache
def _examine(name: str, path: Path, loaded: ModuleType | None) -> tuple[str, list[str]]:
    """Once for each `loaded` module: what runs is the file as it was then, whatever has been edited since."""
    tree = ast.parse(path.read_bytes())
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    imported: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported += _imported_by(node, package)
    return hashlib.sha256(ast.unparse(_WithoutDocstrings().visit(tree)).encode()).hexdigest()[:16], imported


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _imported_by(statement: ast.Import | ast.ImportFrom, package: str) -> Iterator[str]:
    """Names that may be modules. For what a package passes on from elsewhere, the module that defines it."""
    if isinstance(statement, ast.Import):
        yield from (name for alias in statement.names for name in _with_packages(alias.name))
    elif package or not statement.level:
        source = resolve_name("." * statement.level + (statement.module or ""), package)
        yield from _with_packages(source)
        members = vars(sys.modules[source]) if source in sys.modules else {}
        for alias in statement.names:
            yield f"{source}.{alias.name}"
            if source.startswith("lavis_cl") and hasattr(members.get(alias.name), "__qualname__"):
                yield members[alias.name].__module__


def _with_packages(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
