"""How many steps a task trains for under `run.auto_length`, and the learning rate at each.

Under `run.auto_length`, the learning rate stays at its top while the validation score is checked, each time after half
as many steps again: by default after steps 75, 113, 169 and so on. Once a check fails to beat all earlier ones, the
rate falls to `min_lr` over a third more steps, and training ends.

The loss often rests for a while at the level of guessing from the question. So until three times `min_steps`, a failed
check counts only if the loss has fallen by a quarter. A task takes at least `min_steps` and one epoch, and beyond that
at most `max_epoch` epochs. The length follows from the scores and losses, which a snapshot holds.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

import torch

from lavis_cl.config.run import RunSettings

GROWTH = 1.5  # from one check to the next
COOLING = 0.25  # the share of all steps in which the rate falls
PLATEAU = 0.75  # a loss rests while it is above this share of what it was at the first check
PATIENCE = 3  # for so many times `min_steps`

Scores = Sequence[tuple[int, float]]  # steps, and the validation score after them


class AutoLength:
    def __init__(self, run: RunSettings, task: str, steps_per_epoch: int, can_validate: bool) -> None:
        least = max(run.min_steps, steps_per_epoch)
        self.most = max(least, run.max_epoch * steps_per_epoch) if can_validate else least
        if task in run.task_steps:
            least = self.most = run.task_steps[task]
        self._plateau_steps = PATIENCE * run.min_steps
        self._totals = [least]  # that can be chosen
        while self._totals[-1] < self.most:
            self._totals.append(min(self.most, math.ceil(GROWTH * self._totals[-1])))
        # The first check is only there to be beaten.
        checked = [math.floor(least / GROWTH), *self._totals[:-1]] if least < self.most else []
        self.checks = [cooling_start(max(1, total)) for total in checked]

    def steps(self, scores: Scores, losses: Sequence[float]) -> int:
        """The total, unless a later check extends it. `losses` has one for each step so far."""
        known = dict(scores)
        done = [check for check in self.checks if check in known]
        passed = 0
        for number, check in enumerate(done[1:], 1):
            if known[check] > max(known[earlier] for earlier in done[:number]) or self._rests(losses, check):
                passed += 1
        return self._totals[passed]

    def _rests(self, losses: Sequence[float], check: int) -> bool:
        """A loss can rest for long at the level of guessing from the question, before the model starts to use the
        image. A score that stalls there says nothing, whereas one that stalls while the loss falls does."""
        first, now = (fmean(losses[3 * step // 4 : step]) for step in (self.checks[0], check))
        return check < self._plateau_steps and now > PLATEAU * first


def cooling_start(total: int) -> int:
    return math.ceil((1 - COOLING) * total)


class AutoSchedule:
    """Its warm-up ignores the total, so a run of a given length takes the same steps as one that chose it."""

    def __init__(self, optimizer: torch.optim.Optimizer, run: RunSettings, total: Callable[[], int]) -> None:
        self._optimizer, self._run, self._total = optimizer, run, total
        self.warmup_steps = min(run.warmup_steps, int(run.max_warmup_fraction * run.min_steps))

    def set_step(self, step: int) -> None:
        """`step` counts from 0."""
        run, total = self._run, self._total()
        start = cooling_start(total)
        if step >= start:
            rate = run.min_lr + (run.init_lr - run.min_lr) * (total - step) / (total - start + 1)
        elif step < self.warmup_steps:
            rate = run.warmup_lr + (run.init_lr - run.warmup_lr) * (step + 1) / self.warmup_steps
        else:
            rate = run.init_lr
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
