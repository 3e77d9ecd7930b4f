"""The device, the precision and the process group. LAVIS's own set-up works with NCCL only."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lavis.common.dist_utils import get_world_size

from lavis_cl.errors import UserError

T = TypeVar("T")
TIMEOUT = timedelta(hours=2)  # ranks wait here while one downloads weights; the launcher ends the job if one dies


def choose_device(setting: str) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"process {index} needs a GPU, and PyTorch sees {count}; start fewer, or set run.device=cpu")
    return torch.device("cuda", index)


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    """There is no fp16: Flan-T5 overflows in it."""
    gpu_has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    if setting == "bf16" and device.type == "cuda" and not gpu_has_bf16:
        raise UserError("this GPU has no bf16; set run.precision=auto")
    return torch.bfloat16 if setting == "bf16" or (setting == "auto" and gpu_has_bf16) else torch.float32


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins the launcher's other processes, if there are any and this one has not joined them yet."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized() or "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield
        return
    store, rank, ranks = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store.set_timeout(TIMEOUT)
    store = dist.PrefixStore(_attempt(store, rank, ranks), store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)
    yield  # not torn down after an error, as that would wait for ranks which are waiting for this one
    dist.barrier()
    dist.destroy_process_group()


def _attempt(store: dist.Store, rank: int, ranks: int) -> str:
    """A name that the living ranks agree on.

    The launcher keeps its store across restarts, and an early rank would find its dead peers' addresses there.
    So each asks with a token of its own, and the first answers whatever tokens it finds until all have confirmed.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"lavis_cl/asks/{rank}", token)
        name = store.get(f"lavis_cl/answer/{token}").decode()
        store.set(f"lavis_cl/confirmed/{name}/{rank}", "")
        return name
    while waiting := [other for other in range(1, ranks) if not store.check([f"lavis_cl/confirmed/{token}/{other}"])]:
        for other in waiting:
            store.set(f"lavis_cl/answer/{store.get(f'lavis_cl/asks/{other}').decode()}", token)
        time.sleep(0.02)
    return token


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values: list[Any] = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def barrier() -> None:
    if get_world_size() > 1:
        dist.barrier()
