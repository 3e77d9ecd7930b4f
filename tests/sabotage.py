"""Faults to plant in a rank before it starts. They live in a module of their own, so that a child can import them."""

import os
import signal

from lavis_cl.runners.training import Training


def at_step(task, step, rank, fault):
    update = Training._update

    def sabotaged(self, *arguments):
        if (self._task.name, self._at.steps + 1) == (task, step) and rank in (None, int(os.environ["RANK"])):
            fault()
        return update(self, *arguments)

    Training._update = sabotaged


def terminate():
    """As the launcher does: the rank and its workers."""
    os.killpg(os.getpid(), signal.SIGTERM)
