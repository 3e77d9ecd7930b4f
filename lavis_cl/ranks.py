"""This process's place among those of a run. Asking for it does not import PyTorch."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from lavis_cl.errors import UserError

T = TypeVar("T")


def _group() -> Any:
    """`torch.distributed`, once the process group exists."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and hasattr(dist, "is_initialized") and dist.is_initialized() else None


def get_rank() -> int:
    """Also before the process group exists, when only the launcher's variables tell."""
    if dist := _group():
        return dist.get_rank()
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0


def get_world_size() -> int:
    """Of the process group, and 1 without one."""
    return dist.get_world_size() if (dist := _group()) else 1


def is_first_process() -> bool:
    return get_rank() == 0


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * get_world_size()
    if len(values) > 1:
        _group().all_gather_object(values, value)
    return values


def from_first_rank(work: Callable[[], T]) -> T:
    """The first rank does the work, and every rank gets its result, or its error."""
    if get_world_size() == 1:
        return work()
    outcome: Any = None
    try:
        outcome = work() if is_first_process() else None
    except (UserError, OSError) as error:
        outcome = UserError(str(error))
    if isinstance(outcome := gather(outcome)[0], UserError):
        raise outcome
    return outcome


def barrier() -> None:
    if get_world_size() > 1:
        _group().barrier()
