"""The methods by name: the package's own, and those in a user's file."""

from collections.abc import Callable
from typing import Any, TypeVar

from lavis_cl.errors import UserError, unknown
from lavis_cl.methods.base import Method, NoSettings
from lavis_cl.settings import parse_settings

M = TypeVar("M", bound=type[Method])
METHODS: dict[str, type[Method]] = {}


def register_method(name: str) -> Callable[[M], M]:
    """Makes a method available as `model.method.name`."""

    def register(method: M) -> M:
        if name in METHODS:
            raise UserError(f"a method named '{name}' is registered already; choose another name")
        METHODS[name] = method
        return method

    return register


def family(name: Any) -> Any:
    """The same for two methods that have the same settings, and differ in their `router` alone."""
    return "dual_moe" if name == "dual_moe_plus" else name


def parse_method(section: dict[str, Any]) -> tuple[type[Method], Any]:
    """The class and the checked settings that `model.method` names."""
    settings = dict(section)
    name = settings.pop("name")
    if str(name) not in METHODS:
        raise UserError(f"{unknown('method', name, METHODS)} (a method of your own needs model.method_file)")
    if settings and METHODS[name].Settings is NoSettings:
        raise UserError(f"unknown key 'model.method.{next(iter(settings))}'; {name} has no settings")
    return METHODS[name], parse_settings(METHODS[name].Settings, settings, "model.method")
