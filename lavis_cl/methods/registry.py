"""The methods by name: the package's own, and those in a user's file."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from lavis_cl.config.settings import parse_settings
from lavis_cl.errors import UserError, unknown
from lavis_cl.methods.base import Method, NoSettings

M = TypeVar("M", bound=type[Method])


class Preset(NamedTuple):
    of: str
    settings: dict[str, Any]


METHODS: dict[str, type[Method]] = {}
PRESETS: dict[str, Preset] = {}
_REPLACEABLE: dict[str, type[Method]] = {}


def register_method(name: str, replaceable: bool = False) -> Callable[[M], M]:
    """Makes a method available as `model.method.name`.

    Ours are `replaceable` if they came after the first release, since a user's file may have had their name first.
    """

    def register(method: M) -> M:
        if name in METHODS and _REPLACEABLE.get(name) is not METHODS[name]:
            raise UserError(f"a method named '{name}' is registered already; choose another name")
        METHODS[name] = method
        if replaceable:
            _REPLACEABLE[name] = method
        return method

    return register


def register_preset(name: str, of: str, **settings: Any) -> None:
    """Gives a name of its own to the method `of` with these settings."""
    register_method(name)(METHODS[of])
    PRESETS[name] = Preset(of, settings)


def carried_settings(section: Mapping[str, Any], name: str) -> dict[str, Any]:
    """What still holds of a `model.method` section, once the method `name` is chosen in its place.

    The settings beside a method's name are its own. A preset shares them with its method, except for those it fixes.
    """
    first, second = (PRESETS.get(str(n), Preset(n, {})) for n in (section["name"], name))
    fixed = first.settings | second.settings
    return {key: value for key, value in section.items() if key not in fixed} if first.of == second.of else {}


def parse_method(section: dict[str, Any]) -> tuple[type[Method], Any]:
    """The class and the checked settings that `model.method` names."""
    settings = dict(section)
    name = settings.pop("name")
    if str(name) not in METHODS:
        raise UserError(f"{unknown('method', name, METHODS)} (a method of your own needs model.method_file)")
    if settings and METHODS[name].Settings is NoSettings:
        raise UserError(f"unknown key 'model.method.{next(iter(settings))}'; {name} has no settings")
    for key, value in PRESETS[name].settings.items() if name in PRESETS else ():
        if settings.setdefault(key, value) != value:
            raise UserError(f"model.method.{key} must be {value} in {name}; to change it, choose {PRESETS[name].of}")
    return METHODS[name], parse_settings(METHODS[name].Settings, settings, "model.method")
