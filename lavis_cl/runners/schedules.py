"""The learning rate at each step, from a scheduler with LAVIS's interface."""

import math
from collections import ChainMap
from dataclasses import dataclass
from typing import Any

import torch

from lavis_cl.config.run import RunSettings


@dataclass
class _Cosine:
    optimizer: torch.optim.Optimizer
    max_epoch: float
    min_lr: float
    init_lr: float
    decay_rate: float
    warmup_start_lr: float
    warmup_steps: int

    def after_warmup(self, epoch: float) -> float:
        return (self.init_lr - self.min_lr) * 0.5 * (1.0 + math.cos(math.pi * epoch / self.max_epoch)) + self.min_lr

    def step(self, cur_epoch: float, cur_step: int) -> None:
        rise = (self.init_lr - self.warmup_start_lr) * cur_step / max(self.warmup_steps, 1)
        for group in self.optimizer.param_groups:
            group["lr"] = self.after_warmup(cur_epoch) if cur_epoch else min(self.init_lr, self.warmup_start_lr + rise)


class _Decay(_Cosine):
    def after_warmup(self, epoch: float) -> float:
        return max(self.min_lr, self.init_lr * self.decay_rate**epoch)


# These two give the rates of LAVIS's of the same names. The plugin puts LAVIS's registry in front of them.
SCHEDULERS: ChainMap[str, Any] = ChainMap({"linear_warmup_cosine_lr": _Cosine, "linear_warmup_step_lr": _Decay})


class Schedule:
    """Drives a scheduler step by step, since its warm-up would otherwise end with the first epoch."""

    def __init__(self, optimizer: torch.optim.Optimizer, run: RunSettings, steps_per_epoch: int) -> None:
        self._optimizer = optimizer
        self._steps_per_epoch = steps_per_epoch
        self.warmup_steps = min(run.warmup_steps, int(run.max_warmup_fraction * run.max_epoch * steps_per_epoch))
        self._scheduler = SCHEDULERS[run.lr_sched](
            optimizer=optimizer,
            max_epoch=run.max_epoch - self.warmup_steps / steps_per_epoch,
            min_lr=run.min_lr,
            init_lr=run.init_lr,
            decay_rate=run.lr_decay_rate,
            warmup_start_lr=run.warmup_lr,
            warmup_steps=self.warmup_steps,
        )
        self._unscaled = [group["lr"] for group in optimizer.param_groups]
        self._next_step = 0

    def set_step(self, step: int) -> None:
        """`step` counts from 0, across epochs.

        A scheduler may build on its last rate, so it never sees a scaled one, and takes the steps before a resume too.
        """
        groups = self._optimizer.param_groups
        for group, rate in zip(groups, self._unscaled, strict=True):
            group["lr"] = rate
        for taken in range(self._next_step, step + 1):
            epochs_since_warmup = max(0, taken - self.warmup_steps) / self._steps_per_epoch
            self._scheduler.step(cur_epoch=epochs_since_warmup, cur_step=taken + 1)
        self._unscaled, self._next_step = [group["lr"] for group in groups], step + 1
        for group in groups:
            group["lr"] *= group["lr_scale"]
