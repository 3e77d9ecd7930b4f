"""What an optimiser step is made of: the optimiser, accumulation and the exchange of gradients."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lavis_cl.backbones.uploads import upload
from lavis_cl.config.run import RunSettings
from lavis_cl.errors import Diverged, UserError
from lavis_cl.methods.base import Batch, Gradients, Loss
from lavis_cl.models.continual import ContinualModel
from lavis_cl.ranks import get_world_size
from lavis_cl.runners.batch_sizes import BatchSizes, release_memory

Batches = Sequence[tuple[Batch, float]]  # a rank's part of a step, each batch with its weight


class Objective:
    """Steps the optimiser with the gradient over all ranks and accumulated batches.

    Each rank finishes its backward passes alone, and only then do they exchange gradients. DDP exchanges them during
    the pass, where a rank that ran out of memory would leave the others waiting for ever.
    """

    def __init__(self, model: ContinualModel, optimizer: torch.optim.Optimizer, sizes: BatchSizes) -> None:
        self.optimizer, self._model, self._sizes = optimizer, model, sizes
        self.parameters = parameters_of(optimizer)
        if get_world_size() > 1:
            vector = nn.utils.parameters_to_vector(self.parameters).detach()
            release_memory()
            dist.broadcast(vector, src=0)
            for parameter, value in shaped_like(self.parameters, vector).items():
                parameter.detach().copy_(value)
            dist.all_reduce(vector)  # NCCL makes its buffers on first use, and now there is room for them

    def step(self, batches: Callable[[], Batches], max_grad_norm: float | None) -> tuple[dict[str, float], list[Any]]:
        """Takes each of the method's updates. Returns this rank's terms of the loss, and its notes.

        `batches` gives them at the present size. Only the update that ran out of memory is repeated, and nothing has
        to be undone for it, since a loss changes nothing that lasts.
        """
        terms: dict[str, float] = {}
        notes = []
        for update in range(len(self._model.method.updates())):
            found, its_notes, vector = self._sizes.halving(partial(self._own_part, batches, update))
            if vector is not None:
                self._exchange(vector)
            self._adjust_gradients(batches)
            norm = nn.utils.clip_grad_norm_(self.parameters, max_grad_norm or math.inf)
            numbers = torch.stack([number.to(self._model.device) for number in (norm, *found.values())])
            # One rank's loss can be infinite while the gradient is not, and all ranks must stop together.
            total = _mean_over_ranks(numbers[1:].sum(0, keepdim=True))
            norm, *values, loss = torch.cat([numbers, total]).tolist()  # the one wait for the device
            its_terms = dict(zip(found, values, strict=True))
            if not math.isfinite(loss + norm):
                raise Diverged(f"the loss is {loss:g} and the gradient's norm is {norm:g}; no checkpoint is harmed")
            self.optimizer.step()
            self.optimizer.zero_grad()
            del vector  # or it would stay through the next update's passes
            add_terms(terms, its_terms)
            notes += its_notes
        return terms, notes

    def backward(self, batches: Batches, update: int) -> tuple[dict[str, Tensor], list[Any]]:
        """Returns this rank's weighted terms, still on the device, and its notes."""
        terms: dict[str, Any] = {}
        notes: list[Any] = []
        for batch, weight in batches:
            output = self._model(batch, update)
            (output["loss"] * weight).backward()
            terms |= {name: terms.get(name, 0) + weight * term for name, term in output["terms"].items()}
            notes += output["notes"] if weight else []
        return terms, notes

    def _own_part(
        self, batches: Callable[[], Batches], update: int
    ) -> tuple[dict[str, Tensor], list[Any], Tensor | None]:
        """All that needs memory: `backward`, and the vector for the other ranks if there are any."""
        self.optimizer.zero_grad()  # of an attempt that failed
        terms, notes = self.backward(batches(), update)
        return terms, notes, gradient_vector(self.parameters) if get_world_size() > 1 else None

    def _exchange(self, vector: Tensor) -> None:
        """A parameter that no rank has used keeps no gradient, so that Adam leaves it alone. The question writer sits
        out a step in this way when all its samples are fused ones."""
        count = len(self.parameters)
        gradients, uses = _mean_over_ranks(vector).split([len(vector) - count, count])
        is_used = uses.tolist() if any(p.grad is None for p in self.parameters) else [True] * count
        for (parameter, gradient), used in zip(shaped_like(self.parameters, gradients).items(), is_used, strict=True):
            parameter.grad = gradient.to(parameter.dtype) if used else None

    def _adjust_gradients(self, batches: Callable[[], Batches]) -> None:
        gradients = {parameter: parameter.grad for parameter in self.parameters if parameter.grad is not None}
        adjusted = self._model.method.adjust_gradients(gradients, partial(self._gradients_of, batches))
        for parameter in self.parameters:
            parameter.grad = adjusted.get(parameter)

    def _gradients_of(self, batches: Callable[[], Batches], loss: Callable[[Batch], Loss]) -> Gradients:
        vector = self._sizes.halving(lambda: gradient_of(self._model, self.parameters, batches(), loss))
        return shaped_like(self.parameters, _mean_over_ranks(vector))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def shaped_like(parameters: Sequence[nn.Parameter], vector: Tensor) -> Gradients:
    parts = vector.split([parameter.numel() for parameter in parameters])
    return {parameter: part.view_as(parameter) for parameter, part in zip(parameters, parts, strict=True)}


def gradient_vector(parameters: Sequence[nn.Parameter]) -> Tensor:
    """All their gradients, followed by a 1 for each that has one and a 0 for each that has none."""
    gradients = [p.new_zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in parameters]
    uses = upload([float(p.grad is not None) for p in parameters], parameters[0].device)
    return torch.cat([*gradients, uses])


def gradient_of(
    model: ContinualModel, parameters: Sequence[nn.Parameter], batches: Batches, loss: Callable[[Batch], Loss]
) -> Tensor:
    """This rank's, as one vector. It leaves the parameters' own gradients alone."""
    total = torch.zeros(sum(parameter.numel() for parameter in parameters), device=model.device)
    for batch, weight in batches:
        value = weight * model.loss_of(loss, batch, "another loss").total
        total += torch.cat([part.flatten() for part in torch.autograd.grad(value, parameters, materialize_grads=True)])
    return total


def _mean_over_ranks(values: Tensor) -> Tensor:
    """In place, so that it needs no memory."""
    if get_world_size() > 1:
        dist.all_reduce(values)
        values.div_(get_world_size())
    return values


def add_terms(totals: dict[str, float], terms: Mapping[str, float], weight: float = 1.0) -> None:
    for name, value in terms.items():
        totals[name] = totals.get(name, 0.0) + weight * value


def build_optimizer(model: ContinualModel, run: RunSettings) -> torch.optim.AdamW:
    """As in LAVIS, weight decay acts on matrices only. A copy of a whole module has its own rate."""
    copies = model.backbone.adapters.copies
    own_rates, frozen, chosen_groups = copies.rate_scales, copies.frozen, model.method.parameter_groups()
    groups: list[dict[str, Any]] = [
        {"params": chosen, "lr_scale": scale * own, "weight_decay": run.weight_decay if matrices else 0.0}
        for parameters, scale in [([p for p in given if p not in frozen], scale) for given, scale in chosen_groups]
        for own in dict.fromkeys([1.0, *own_rates.values()])
        for matrices in (True, False)
        if (chosen := [p for p in parameters if (p.ndim > 1) == matrices and own_rates.get(p, 1.0) == own])
    ]
    for module in copies.modules.keys() - copies.frozen_modules:
        if not any(p in own_rates for group in groups for p in group["params"]):
            name = model.backbone.stored_name(module)
            raise UserError(f"{name} trains as part of an adapter, and this method trains none")
    return torch.optim.AdamW(groups, lr=run.init_lr, betas=(0.9, run.beta2), eps=run.adam_epsilon, fused=True)
