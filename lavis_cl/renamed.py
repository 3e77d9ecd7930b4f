"""Keeps released names working beside those that replaced them."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

from lavis_cl.errors import UserError

F = TypeVar("F", bound=Callable[..., Any])


def keep_released_names(cls: type, released: Mapping[str, str]) -> None:
    """Makes both names of each pair mean the same function in `cls`, whichever of them its nearest class defines.

    So an override under either name is called under both, and `super()` reaches the parent's under both.
    """
    for names in released.items():
        if len({vars(cls)[name] for name in names if name in vars(cls)}) > 1:
            old, new = names
            raise UserError(f"{cls.__name__} defines {old} and {new}, which is now its name; rename your own {new}")
        for owner in cls.__mro__:
            if defined := [vars(owner)[name] for name in names if name in vars(owner)]:
                for name in names:
                    if name not in vars(owner):
                        setattr(cls, name, defined[0])
                break


def also_takes(**released: str) -> Callable[[F], F]:
    """Lets a function take each released keyword in place of its present name."""

    def decorate(function: F) -> F:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            return function(*arguments, **{released.get(name, name): value for name, value in keywords.items()})

        return cast(F, call)

    return decorate
