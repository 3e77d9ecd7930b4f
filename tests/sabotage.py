"""Faults to plant in a rank before it starts. They live in a module of their own, so that a child can import them."""

import os
import signal
import time
from collections import Counter
from itertools import count
from unittest.mock import patch

import torch

from lavis_cl.datasets import benchmark
from lavis_cl.models.continual import ContinualModel
from lavis_cl.runners import provenance
from lavis_cl.runners.training import Training


def at_step(task, step, rank, fault):
    take_step = Training._step

    def sabotaged(self, *arguments):
        if (self._task.name, self._at.steps + 1) == (task, step) and rank in (None, int(os.environ["RANK"])):
            fault()
        return take_step(self, *arguments)

    Training._step = sabotaged


def terminate():
    """As the launcher does: the rank and its workers."""
    os.killpg(os.getpid(), signal.SIGTERM)


def other_libraries(rank):
    if int(os.environ["RANK"]) == rank:
        provenance.version = lambda package: "0"


def slow_shards(note):
    """Building takes two seconds. The second rank writes to `note` how long it waits in the process group."""
    build, share = benchmark.build_shards, benchmark.from_first_rank

    def slow(*arguments):
        time.sleep(2)
        return build(*arguments)

    def timed(work):
        started, outcome = time.monotonic(), share(work)
        if os.environ["RANK"] == "1":
            note.write_text(str(time.monotonic() - started))
        return outcome

    benchmark.build_shards, benchmark.from_first_rank = slow, timed


def _run_out(*_):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory")


def out_of_memory(failures):
    """A forward pass fails in the decoder. A backward pass fails at the first adapted layer, when the later ones have
    their gradients already."""
    loss_of, losses = ContinualModel.loss_of, Counter()

    def failing(self, *arguments):
        task = self.method.tasks[-1]
        losses[task] += 1
        now = (int(os.environ["RANK"]), task, losses[task])
        if (*now, "forward") in failures:
            with patch.object(self.backbone, "token_logits", _run_out):
                return loss_of(self, *arguments)
        if (*now, "backward") in failures:

            def plant(layer, inputs, output):
                if output.requires_grad:
                    output.register_hook(_run_out)

            with self.backbone.get_submodule(self.backbone.adapter_layers()[0]).register_forward_hook(plant):
                return loss_of(self, *arguments)
        return loss_of(self, *arguments)

    ContinualModel.loss_of = failing


def failing_encoder(at_training_image):
    encode_each, images = ContinualModel.encode_each, count(1)

    def failing(self, pixels):
        if self.training and next(images) == at_training_image:
            _run_out()
        return encode_each(self, pixels)

    return patch.object(ContinualModel, "encode_each", failing)
