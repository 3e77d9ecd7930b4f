"""Checks a section of the configuration against the dataclass that declares its keys.

A key declares its role and its range beside its type, as in `rank: Annotated[int, ADAPTERS, POSITIVE] = 64`, and its
meaning in a docstring on the next line.
"""

import ast
import dataclasses
import inspect
import textwrap
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, TypeVar, cast, get_type_hints

from annotated_types import Ge, Gt, Interval
from pydantic import AfterValidator, BaseModel, ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from lavis_cl.config.roles import annotations
from lavis_cl.errors import UserError, unknown

S = TypeVar("S")

POSITIVE, NOT_NEGATIVE, FRACTION, BELOW_ONE = Gt(0), Ge(0), Interval(ge=0, le=1), Interval(ge=0, lt=1)
REQUIRED: Any = "???"  # the default of a key that has none, as project files write it
_RULES = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


class InvalidSetting(ValueError):
    """Raised by a settings dataclass; `parse_settings` adds the section's name."""


def require(holds: bool, message: str) -> None:
    """For a rule in `__post_init__` that joins several keys. `message` starts with the key that it is about."""
    if not holds:
        raise InvalidSetting(message)


@dataclasses.dataclass(frozen=True)
class Choices:
    values: tuple[Any, ...]

    def __call__(self, value: Any) -> Any:
        if value is not None and value not in self.values:
            raise ValueError(f"one of {', '.join(map(str, self.values))}")
        return value


def one_of(*choices: Any) -> AfterValidator:
    """For `Annotated`. Unlike `Literal`, it lets a subclass change the default without repeating the choices."""
    return AfterValidator(Choices(choices))


def parse_settings(schema: type[S], values: Any, section: str, other_keys: Sequence[str] = ()) -> S:
    """Builds `schema` from plain values, less `other_keys`. Unknown keys and bad values raise `UserError`."""
    if not isinstance(values, Mapping):
        raise UserError(f"{section} must be a section of keys, not {values!r}")
    filled = with_defaults(schema, {key: value for key, value in values.items() if key not in other_keys})
    unset = [key for key, value in flattened(filled, f"{section}.").items() if value == REQUIRED]
    unknown_keys = filled.keys() - get_type_hints(schema).keys()
    if unknown_keys:
        raise unknown("key", min(unknown_keys, key=str), [*get_type_hints(schema), *other_keys], prefix=f"{section}.")
    if unset:
        raise UserError(f"{unset[0]} is not set; add --options {unset[0]}=...")
    try:
        return _validator(cast(Any, schema)).validate_python(filled)
    except ValidationError as error:
        raise _explained(error.errors()[0], schema, section) from None


@cache
def _validator(schema: type) -> TypeAdapter[Any]:
    return TypeAdapter(_validated(schema))


def _validated(schema: type) -> Any:
    """A type for pydantic. A subclass's keys keep the rules that its parents gave them."""
    hints, added = get_type_hints(schema), annotations(schema)
    keys = {}
    for key in (field.name for field in dataclasses.fields(schema)):
        kind = _validated(hints[key]) if dataclasses.is_dataclass(hints[key]) else hints[key]
        keys[key] = Annotated[(kind, *added[key])] if added[key] else kind
    section = with_config(_RULES)(TypedDict(schema.__name__, keys))  # type: ignore[operator]
    return Annotated[section, AfterValidator(lambda values: schema(**values))]


def _explained(fault: Mapping[str, Any], schema: Any, section: str) -> UserError:
    place = list(fault["loc"])
    while place and dataclasses.is_dataclass(get_type_hints(schema).get(place[0])):
        schema, section = get_type_hints(schema)[place[0]], f"{section}.{place.pop(0)}"
    context, key = fault.get("ctx", {}), f"{section}.{place[0]}" if place else section
    if fault["type"] == "extra_forbidden":
        return unknown("key", place[0], get_type_hints(schema), prefix=f"{section}.")
    if isinstance(context.get("error"), InvalidSetting):
        return UserError(f"{section}.{context['error']}")
    bounds = [f"{words} {context[bound]}" for bound, words in _BOUNDS.items() if bound in context]
    wanted = bounds[0] if bounds else context.get("error") or fault["msg"].removeprefix("Input should be ")
    wanted = "a section of keys" if fault["type"] == "dict_type" else str(wanted).partition(", unable")[0]
    return UserError(f"{key} must be {wanted}, not {fault['input']!r}")


def as_plain(settings: Any) -> dict[str, Any]:
    """As a project file or a stored run would hold them."""
    return to_jsonable_python(dataclasses.asdict(settings))


def defaults_of(schema: Any) -> dict[str, Any]:
    defaults = {}
    for field in dataclasses.fields(schema):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        defaults[field.name] = REQUIRED if value is dataclasses.MISSING else value
    return to_jsonable_python(defaults)


def with_defaults(schema: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """For a stored run, a key that was added since has the default that says how things were before it."""
    return merged(defaults_of(schema), given)


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The second overrules the first, key by key within sections too."""
    both = dict(first)
    for key, value in second.items():
        is_section = isinstance(value, Mapping) and isinstance(both.get(key), Mapping)
        both[key] = merged(both[key], value) if is_section else value
    return both


def meanings(schema: type) -> dict[str, str]:
    """By key of a dataclass or a pydantic model, the docstring under its declaration."""
    found = {}
    for base in reversed(schema.__mro__):
        if base is BaseModel or not inspect.get_annotations(base):
            continue
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body  # type: ignore[attr-defined]
        for line, following in pairwise(body):
            if isinstance(line, ast.AnnAssign) and isinstance(following, ast.Expr):
                found[ast.unparse(line.target)] = " ".join(ast.literal_eval(following.value).split())
    return found


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """For each dotted key whose value changed, a phrase that gives both values."""
    changed: dict[str, str] = {}
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            changed |= {f"{key}.{inner}": text for inner, text in differences(before, after).items()}
        elif before != after:
            changed[key] = f"was {before!r}, is now {after!r}"
    return changed


def flattened(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
