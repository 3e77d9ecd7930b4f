"""Checks a section of the configuration against the dataclass that declares its keys.

A key declares its range and its role beside its type, as in `rank: Annotated[int, ADAPTERS, POSITIVE] = 64`.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, TypeVar, cast, get_type_hints

from annotated_types import BaseMetadata, Ge, GroupedMetadata, Gt, Interval
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import AfterValidator, TypeAdapter, ValidationError

from lavis_cl.config.roles import annotations
from lavis_cl.errors import UserError, unknown

S = TypeVar("S")

POSITIVE, NOT_NEGATIVE, FRACTION, BELOW_ONE = Gt(0), Ge(0), Interval(ge=0, le=1), Interval(ge=0, lt=1)
_RULES = (BaseMetadata, GroupedMetadata, AfterValidator)
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


class InvalidSetting(ValueError):
    """Raised by a settings dataclass; `parse_settings` adds the section's name."""


def require(holds: bool, message: str) -> None:
    """For a rule in `__post_init__` that joins several keys. `message` starts with the key that it is about."""
    if not holds:
        raise InvalidSetting(message)


def one_of(*choices: Any) -> AfterValidator:
    """For `Annotated`. OmegaConf does not take `Literal` before its version 2.4."""

    def check(value: Any) -> Any:
        require(value is None or value in choices, f"one of {', '.join(map(str, choices))}")
        return value

    return AfterValidator(check)


@cache
def _validators(schema: type) -> dict[str, TypeAdapter[Any]]:
    rules = {key: [r for r in added if isinstance(r, _RULES)] for key, added in annotations(schema).items()}
    return {key: TypeAdapter(Annotated[(Any, *own)]) for key, own in rules.items() if own}


def _check_values(schema: type, values: DictConfig, section: str) -> None:
    for key, validator in _validators(schema).items():
        try:
            if values[key] is not None:
                validator.validate_python(values[key])
        except ValidationError as error:
            ((kind, limit),) = error.errors()[0]["ctx"].items()
            wanted = f"{_BOUNDS[kind]} {limit}" if kind in _BOUNDS else limit
            raise UserError(f"{section}.{key} must be {wanted}, not {values[key]!r}") from None


def as_dict(section: Any) -> dict[str, Any]:
    """An OmegaConf section as plain values, with its interpolations resolved."""
    return cast(dict[str, Any], OmegaConf.to_container(section, resolve=True))


def literal(value: Any) -> Any:
    """Plain values, escaped so that OmegaConf takes a `${` in them for text and not for an interpolation."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, Mapping):
        return {key: literal(item) for key, item in value.items()}
    return [literal(item) for item in value] if isinstance(value, list | tuple) else value


def parse_settings(schema: type[S], values: Any, section: str, other_keys: Sequence[str] = ()) -> S:
    """Builds `schema` from a mapping, less `other_keys`. Unknown keys, wrong types and bad values raise `UserError`."""
    if OmegaConf.is_config(values):
        values = as_dict(values)
    if not isinstance(values, Mapping):
        raise UserError(f"{section} must be a section of keys, not {values!r}")
    types = get_type_hints(schema)
    values = {key: value for key, value in values.items() if key not in other_keys}
    for key, value in values.items():
        if key not in types:
            raise unknown("key", key, [*types, *other_keys], prefix=f"{section}.")
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{section}.{key} must be a finite number")
        if dataclasses.is_dataclass(types[key]):
            parse_settings(types[key], value, f"{section}.{key}")
    try:
        merged: Any = OmegaConf.merge(OmegaConf.structured(schema), literal(values))
        _check_values(schema, merged, section)
        return cast(S, OmegaConf.to_object(merged))
    except MissingMandatoryValue as error:
        raise UserError(
            f"{section}.{error.full_key} is not set; add --options {section}.{error.full_key}=..."
        ) from None
    except OmegaConfBaseException as error:
        where = f"{section}.{error.full_key}" if error.full_key else section
        raise UserError(f"{where}: {str(error).splitlines()[0]}") from None
    except InvalidSetting as error:
        raise UserError(f"{section}.{error}") from None


def with_defaults(schema: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, and the keys that were added since. A new key's default is how things were before it."""
    types = get_type_hints(schema)
    filled = as_dict(OmegaConf.structured(schema)) | dict(stored)
    nested = (key for key in stored if dataclasses.is_dataclass(types.get(key)))
    return filled | {key: with_defaults(types[key], stored[key]) for key in nested}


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
