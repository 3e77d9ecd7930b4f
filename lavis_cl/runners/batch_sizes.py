"""How many samples a rank takes at a time. The ranks agree on the sizes, and within a run they only ever shrink.

For training, `auto` tries a step on the task's longest texts, with replay and Adam's state, and keeps a tenth of the
GPU free. For scoring, it starts with 512 on a GPU and 64 on a CPU. The sizes are stored in `batch_sizes.json`. On a
CPU, a process that runs out of memory is usually killed, so `auto` cannot help there.
"""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch

from lavis_cl.backbones.out_of_memory import is_out_of_memory
from lavis_cl.config.run import AUTO, RunSettings
from lavis_cl.errors import UserError
from lavis_cl.ranks import gather, get_world_size

T = TypeVar("T")
TRAIN, EVAL = "batch_size_train", "batch_size_eval"
LARGEST_EVAL = {"cuda": 512, "cpu": 64}  # larger ones gain little, and a CPU that runs out of memory cannot recover
SPARE = 0.1  # of a GPU's memory, held back in a trial: for longer texts, larger images and fragmentation
logger = logging.getLogger(__name__)


def release_memory() -> None:
    """Gives PyTorch's cache back to the GPU. NCCL and cuBLAS cannot allocate from it."""
    gc.collect()  # a failed pass's tensors hang on its traceback
    torch.cuda.empty_cache()


class BatchSizes:
    def __init__(
        self,
        run: RunSettings,
        device: torch.device,
        limits: Mapping[str, int] | None = None,
        store: Callable[[dict[str, int]], None] = lambda sizes: None,
    ) -> None:
        """`limits` are from an earlier attempt at the run. `store` is told of every change."""
        self._run, self._device, self._store, self._peak_gb = run, device, store, 0.0
        largest = {TRAIN: math.ceil((run.global_batch_size or 1) / get_world_size()), EVAL: LARGEST_EVAL[device.type]}
        asked = {key: largest[key] if self.is_auto(key) else getattr(run, key) for key in largest}
        self.sizes = {key: min(size, (limits or {}).get(key, size)) for key, size in asked.items()}

    def __getitem__(self, key: str) -> int:
        return self.sizes[key]

    @property
    def peak_gpu_gb(self) -> float:
        """So far, without the trials."""
        now = torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else 0
        return max(self._peak_gb, round(now / 1e9, 2))

    def is_auto(self, key: str) -> bool:
        return getattr(self._run, key) == AUTO

    def largest_fitting(self, key: str, trial: Callable[[int], object], most: int) -> int:
        """On this rank: the largest size up to `most` with which `trial` does not run out of memory."""
        if key == TRAIN:  # in scoring, a batch has just filled the device and failed
            self._peak_gb = self.peak_gpu_gb
        low, high, size = 0, most + 1, most
        while low + 1 < high:
            low, high = (size, high) if self._fits(trial, size) else (low, size)
            size = (low + high) // 2
        release_memory()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        if not low:
            raise UserError(_too_large(key, 1))
        return low

    def agree(self, key: str, size: int) -> bool:
        """Every rank calls it with the size that it can take. Returns whether the common size has shrunk."""
        if shrunk := (least := min(gather(size))) < self.sizes[key]:
            logger.info("run.%s: %d samples fit in memory, and %d do not.", key, least, self.sizes[key])
            self.sizes[key] = least
            self._store(self.sizes)
        return shrunk

    def halving(self, work: Callable[[], T]) -> T:
        """Every rank calls it. While `work` runs out of memory on any, all halve the training size and do it again.

        `work` must not wait for another rank, which may have left it.
        """
        before = self.sizes[TRAIN]
        while True:
            results = []
            try:
                results.append(work())
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            if not results:
                release_memory()
            if all(gather(bool(results))):
                break
            if self.sizes[TRAIN] == 1:
                raise UserError(_too_large(TRAIN, 1))
            self.sizes[TRAIN] = math.ceil(self.sizes[TRAIN] / 2)
        if self.sizes[TRAIN] < before:  # only a size that has worked, or a run that failed for good would resume at 1
            logger.warning(
                "A step ran out of memory with batches of %d, so the run goes on with %d. Its steps keep their "
                "samples, but it is no longer bit-exact.",
                *(before, self.sizes[TRAIN]),
            )
            self._store(self.sizes)
        return results[0]

    @contextmanager
    def advising(self, key: str) -> Iterator[None]:
        """Says what to do about running out of memory inside the block."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise UserError(_too_large(key, self.sizes[key])) from None
            raise

    def _fits(self, trial: Callable[[int], object], size: int) -> bool:
        release_memory()
        is_gpu = self._device.type == "cuda"
        try:
            spare = int(SPARE * torch.cuda.get_device_properties(self._device).total_memory) if is_gpu else 0
            _held = torch.empty(spare, dtype=torch.uint8, device=self._device)
            trial(size)
        except Exception as error:
            if is_out_of_memory(error):
                return False
            raise
        return True


def _too_large(key: str, size: int) -> str:
    if size == 1:
        return "out of memory with one sample at a time; `lavis-cl plan --gpu-gb N` names the settings that need less"
    return (
        f"out of memory with batches of {size}. Give the same command again with a smaller run.{key}, such as "
        f"{size // 2}. The run then resumes with steps of the same size, but is no longer bit-exact"
    )
