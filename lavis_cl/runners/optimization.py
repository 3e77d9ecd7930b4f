"""The optimiser steps of one task: accumulation, the learning-rate schedule and the exchange of gradients."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from lavis.common.dist_utils import get_rank, get_world_size
from lavis.common.registry import registry
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError
from lavis_cl.methods.base import Batch, Step
from lavis_cl.models.continual import ContinualModel
from lavis_cl.progress import progress
from lavis_cl.runners.batches import BatchSource
from lavis_cl.runners.curves import Curves
from lavis_cl.runners.devices import gather
from lavis_cl.runners.settings import RunSettings
from lavis_cl.runners.steps import Stages, plan_epoch
from lavis_cl.runners.task_data import CurrentTask
from lavis_cl.seeds import seed_everything, seeded, stable_hash


class _Trainable(nn.Module):
    """Shows DDP the trainable parameters alone, so that it does not broadcast the backbone at every task."""

    def __init__(self, model: ContinualModel, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.trainable = nn.ParameterList(parameters)
        self._model = model.__call__

    def forward(self, batch: Batch, update: int) -> Tensor:
        self.output = self._model(batch, update)
        return self.output["loss"]


class _Objective:
    """The gradient of one update, over all ranks and accumulated batches."""

    def __init__(self, model: ContinualModel, optimizer: torch.optim.Optimizer) -> None:
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._trainable = _Trainable(model, self.parameters)
        self._loss: Any = self._trainable
        if get_world_size() > 1:
            # An adapter can sit out a batch, as the question writer does when all its samples are fused ones.
            self._loss = DistributedDataParallel(self._trainable, find_unused_parameters=True)

    def backward(self, batches: Sequence[tuple[Batch, float]], update: int) -> tuple[dict[str, float], list[Any]]:
        """Returns this rank's weighted terms, and its notes."""
        terms: dict[str, Any] = {}
        notes: list[Any] = []
        for index, (batch, weight) in enumerate(batches, 1):
            with self._loss.no_sync() if get_world_size() > 1 and index < len(batches) else nullcontext():
                (self._loss(batch, update) * weight).backward()
            output = self._trainable.output
            terms |= {name: terms.get(name, 0) + weight * term for name, term in output["terms"].items()}
            notes += output["notes"] if weight else []
        return {name: term.item() for name, term in terms.items()}, notes


class Schedule:
    """Drives a LAVIS scheduler, whose warm-up would otherwise end with the first epoch, step by step."""

    def __init__(self, optimizer: torch.optim.Optimizer, run: RunSettings, steps_per_epoch: int) -> None:
        self._optimizer = optimizer
        self._steps_per_epoch = steps_per_epoch
        self.warmup_steps = min(run.warmup_steps, int(run.max_warmup_fraction * run.max_epoch * steps_per_epoch))
        self._scheduler = registry.get_lr_scheduler_class(run.lr_sched)(
            optimizer=optimizer,
            max_epoch=run.max_epoch - self.warmup_steps / steps_per_epoch,
            min_lr=run.min_lr,
            init_lr=run.init_lr,
            decay_rate=run.lr_decay_rate,
            warmup_start_lr=run.warmup_lr,
            warmup_steps=self.warmup_steps,
        )

    def set_step(self, step: int) -> None:
        """`step` counts from 0, across epochs."""
        epochs_since_warmup = max(0, step - self.warmup_steps) / self._steps_per_epoch
        self._scheduler.step(cur_epoch=epochs_since_warmup, cur_step=step + 1)
        for group in self._optimizer.param_groups:
            group["lr"] *= group["lr_scale"]


def build_optimizer(model: ContinualModel, run: RunSettings) -> torch.optim.AdamW:
    """As in LAVIS, weight decay acts on matrices only."""
    groups = [
        {"params": chosen, "lr_scale": scale, "weight_decay": run.weight_decay if matrices else 0.0}
        for parameters, scale in model.method.parameter_groups()
        for matrices in (True, False)
        if (chosen := [p for p in parameters if (p.ndim > 1) == matrices])
    ]
    return torch.optim.AdamW(groups, lr=run.init_lr, betas=(0.9, run.beta2), fused=True)


class Training:
    """The training of one task, or of several that are learned at once."""

    def __init__(
        self, model: ContinualModel, task: CurrentTask, source: BatchSource, run: RunSettings, curves: Curves
    ) -> None:
        self._model, self._task, self._source, self._run, self._curves = model, task, source, run, curves
        self._step_size = run.step_size(get_world_size())
        self._steps_done = self._steps = 0
        self._terms: dict[str, float] = defaultdict(float)

    def run(self, stages: Stages) -> dict[str, Any]:
        """Returns figures for the results."""
        self._steps = self._run.max_epoch * sum(math.ceil(len(part) / self._step_size) for part in stages.values())
        self._model.train()
        with progress(total=self._steps, desc=f"{self._task.name}: training") as self._bar:
            done = [self._stage(records, group) for group, records in stages.items()]
        self._model.eval()
        return {
            "trainable_parameters": done[0]["trainable_parameters"],
            "steps": self._steps,
            "warmup_steps": sum(stage["warmup_steps"] for stage in done),
            "global_batch_size": self._step_size,
            "world_size": get_world_size(),
            "epoch_losses": [loss for stage in done for loss in stage["epoch_losses"]],
            "loss_terms": {name: total / self._steps for name, total in self._terms.items()},
            "object_groups": [group for group in stages if group is not None],
        }

    def _stage(self, records: Sequence[Record], group: int | None) -> dict[str, Any]:
        """All epochs, with a new optimiser, schedule and DDP wrapper."""
        run, rank, world_size = self._run, get_rank(), get_world_size()
        stage = [len(self._model.method.tasks), *([] if group is None else [group])]
        optimizer = build_optimizer(self._model, run)
        steps_per_epoch = math.ceil(len(records) / self._step_size)
        schedule = Schedule(optimizer, run, steps_per_epoch)
        objective = _Objective(self._model, optimizer)
        losses = []
        for epoch in range(run.max_epoch):
            seed_everything(run.seed, "dropout", *stage, epoch, rank)
            order = stable_hash(run.seed, "order", *stage, epoch)
            steps = plan_epoch(records, order, self._step_size, run.batch_size_train, rank, world_size)
            batches = self._source.load(self._task.images, [micro.records for step in steps for micro in step])
            total = 0.0
            for number, step in enumerate(steps, epoch * steps_per_epoch):
                schedule.set_step(number)
                loaded = [(self._source.with_targets(next(batches)), micro.weight) for micro in step]
                terms = self._step(objective, optimizer, loaded)
                total += sum(terms.values())
                _add(self._terms, terms)
                self._curves.after_step(terms, optimizer.param_groups[0]["lr"])
                self._bar.set_postfix(loss=f"{sum(terms.values()):.3f}", refresh=False)
                self._bar.update()
            losses.append(total / steps_per_epoch)
        count = sum(parameter.numel() for parameter in objective.parameters)
        return {"trainable_parameters": count, "warmup_steps": schedule.warmup_steps, "epoch_losses": losses}

    def _step(
        self, objective: _Objective, optimizer: torch.optim.Optimizer, batches: Sequence[tuple[Batch, float]]
    ) -> dict[str, float]:
        """Takes the method's updates and calls `after_step`. Returns the loss's terms, as means over all ranks."""
        method = self._model.method
        self._steps_done += 1
        terms: dict[str, float] = defaultdict(float)
        notes = []
        for update in range(len(method.updates())):
            its_terms, its_notes = objective.backward(batches, update)
            loss = sum(its_terms.values())
            norm = nn.utils.clip_grad_norm_(objective.parameters, self._run.max_grad_norm or math.inf).item()
            if not math.isfinite(loss + norm):
                raise UserError(
                    f"task '{self._task.name}', step {self._steps_done}: the loss is {loss:g} and the gradient's "
                    f"norm is {norm:g}; the earlier tasks' checkpoints are intact"
                )
            optimizer.step()
            optimizer.zero_grad()
            _add(terms, its_terms)
            notes += its_notes

        records = [record for batch, weight in batches if weight for record in batch.records]
        shares = gather((records, notes, terms))
        records = [record for theirs, _, _ in shares for record in theirs]
        notes = [note for _, theirs, _ in shares for note in theirs]
        seed = self._run.seed, "after step", len(method.tasks), self._steps_done
        with torch.no_grad(), seeded(*seed, device=self._model.device):
            method.after_step(Step(records, notes, self._steps_done, self._steps))
        means: dict[str, float] = defaultdict(float)
        for _, _, theirs in shares:
            _add(means, theirs, 1 / len(shares))
        return means


def _add(totals: dict[str, float], terms: Mapping[str, float], weight: float = 1.0) -> None:
    for name, value in terms.items():
        totals[name] += weight * value
