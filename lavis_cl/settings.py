"""Checks a section of the configuration against the dataclass that declares its keys."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar, cast, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lavis_cl.errors import UserError, unknown

S = TypeVar("S")
# Keys that stored runs may lack, with the values under which those ran.
_LATER_KEYS: dict[str, Any] = {
    "adapter_placement": "qformer",
    "router": "lstm",
    "ridge_penalty": 0.01,
    "ridge_temperature": 0.1,
    "text_processor": {},
}


class InvalidSetting(ValueError):
    """Raised by a settings dataclass; `parse_settings` adds the section's name."""


def require(holds: bool, message: str) -> None:
    """For `__post_init__`. `message` starts with the key that it is about."""
    if not holds:
        raise InvalidSetting(message)


def require_positive(settings: object, *keys: str) -> None:
    """Each of `keys` must be above zero, or null where its type allows that."""
    for key in keys:
        value = getattr(settings, key)
        require(value is None or value > 0, f"{key} must be above 0, not {value}")


def require_not_negative(settings: object, *keys: str) -> None:
    for key in keys:
        require(getattr(settings, key) >= 0, f"{key} must not be negative")


def require_fraction(settings: object, *keys: str) -> None:
    for key in keys:
        require(0 <= getattr(settings, key) <= 1, f"{key} must be from 0 to 1")


def require_one_of(settings: object, **choices: Collection[Any]) -> None:
    for key, allowed in choices.items():
        value = getattr(settings, key)
        require(value in allowed, f"{key} must be one of {', '.join(map(str, allowed))}, not '{value}'")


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
        return cast(S, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), literal(values))))
    except MissingMandatoryValue as error:
        raise UserError(
            f"{section}.{error.full_key} is not set; add --options {section}.{error.full_key}=..."
        ) from None
    except OmegaConfBaseException as error:
        where = f"{section}.{error.full_key}" if error.full_key else section
        raise UserError(f"{where}: {str(error).splitlines()[0]}") from None
    except InvalidSetting as error:
        raise UserError(f"{section}.{error}") from None


def with_later_keys(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, with those keys of the current ones that did not exist when they were stored."""
    filled = {key: value for key, value in _LATER_KEYS.items() if key in current} | dict(stored)
    for key, value in stored.items():
        if isinstance(value, Mapping) and isinstance(current.get(key), Mapping):
            filled[key] = with_later_keys(value, current[key])
    return filled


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
