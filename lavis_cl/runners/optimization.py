"""The optimiser steps of one task: accumulation, the learning-rate schedule and the exchange of gradients."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from lavis.common.dist_utils import get_rank, get_world_size
from lavis.common.registry import registry
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError
from lavis_cl.methods.base import Batch
from lavis_cl.models.continual import ContinualModel
from lavis_cl.progress import progress
from lavis_cl.runners.batches import BatchSource, Images
from lavis_cl.runners.curves import Curves
from lavis_cl.runners.devices import gather
from lavis_cl.runners.settings import RunSettings
from lavis_cl.runners.steps import Stages, plan_epoch
from lavis_cl.seeds import seed_everything, stable_hash


class _Objective(nn.Module):
    """Shows DDP the trainable parameters alone, so that it does not broadcast the backbone at every task."""

    def __init__(self, model: ContinualModel, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.trainable = nn.ParameterList(parameters)
        self._loss = model.__call__

    def forward(self, batch: Batch) -> Tensor:
        return self._loss(batch)["loss"]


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


def optimize(
    model: ContinualModel, stages: Stages, images: Images, source: BatchSource, run: RunSettings, curves: Curves
) -> dict[str, Any]:
    """Trains on the newest task. Returns figures for the results."""
    done = [_optimize_stage(model, records, images, source, run, curves, group) for group, records in stages.items()]
    return done[0] | {
        "steps": sum(stage["steps"] for stage in done),
        "warmup_steps": sum(stage["warmup_steps"] for stage in done),
        "epoch_losses": [loss for stage in done for loss in stage["epoch_losses"]],
        "object_groups": [group for group in stages if group is not None],
    }


def _optimize_stage(
    model: ContinualModel,
    records: Sequence[Record],
    images: Images,
    source: BatchSource,
    run: RunSettings,
    curves: Curves,
    group: int | None,
) -> dict[str, Any]:
    """All epochs, with a new optimiser, schedule and DDP wrapper."""
    task = model.method.tasks[-1]
    stage = [len(model.method.tasks)] if group is None else [len(model.method.tasks), group]
    rank, world_size = get_rank(), get_world_size()
    step_size = run.step_size(world_size)
    steps_per_epoch = math.ceil(len(records) / step_size)
    optimizer = build_optimizer(model, run)
    schedule = Schedule(optimizer, run, steps_per_epoch)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    objective: Any = _Objective(model, parameters)
    if world_size > 1:
        # An adapter can sit out a batch, as the question writer does when all its samples are fused ones.
        objective = DistributedDataParallel(objective, find_unused_parameters=True)

    model.train()
    losses = []
    with progress(total=run.max_epoch * steps_per_epoch, desc=f"{task}: training") as bar:
        for epoch in range(run.max_epoch):
            seed_everything(run.seed, "dropout", *stage, epoch, rank)
            order = stable_hash(run.seed, "order", *stage, epoch)
            steps = plan_epoch(records, order, step_size, run.batch_size_train, rank, world_size)
            batches = source.load(images, [micro.records for step in steps for micro in step])
            total = 0.0
            for number, step in enumerate(steps, epoch * steps_per_epoch):
                schedule.set_step(number)
                step_loss = torch.zeros((), device=model.device)
                for micro in step:
                    with objective.no_sync() if world_size > 1 and micro is not step[-1] else nullcontext():
                        loss = objective(next(batches)) * micro.weight
                        loss.backward()
                    step_loss += loss.detach()
                norm = nn.utils.clip_grad_norm_(parameters, run.max_grad_norm or math.inf)
                if not (step_loss + norm).isfinite():
                    raise UserError(
                        f"task '{task}', step {number + 1}: the loss is {step_loss.item():g} and the gradient's "
                        f"norm is {norm.item():g}; the earlier tasks' checkpoints are intact"
                    )
                optimizer.step()
                optimizer.zero_grad()
                model.method.after_step()
                value = step_loss.item()
                total += value
                curves.after_step(value, optimizer.param_groups[0]["lr"])
                bar.set_postfix(loss=f"{value:.3f}", refresh=False)
                bar.update()
            losses.append(sum(gather(total)) / world_size / steps_per_epoch)
    model.eval()
    return {
        "trainable_parameters": sum(parameter.numel() for parameter in parameters),
        "steps": run.max_epoch * steps_per_epoch,
        "warmup_steps": schedule.warmup_steps,
        "global_batch_size": step_size,
        "world_size": world_size,
        "epoch_losses": losses,
    }
