"""Training curves for TensorBoard."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from lavis_cl.ranks import is_first_process
from lavis_cl.storage.files import check_guards

logger = logging.getLogger(__name__)


class Curves:
    """Steps count on across tasks. Without a folder, and on other ranks than the first, nothing is written.

    PyTorch's `SummaryWriter` writes from a thread, which a full disk kills, and then waits for that thread for ever.
    """

    def __init__(self, folder: Path | None, steps_done: int) -> None:
        self._step = steps_done
        self._file = None
        if folder and is_first_process():
            check_guards(folder)
            folder.mkdir(exist_ok=True)
            name = f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
            self._file = (folder / name).open("xb", buffering=0)
            self._write(file_version="brain.Event:2")
            # Hides what an interrupted run logged of the steps that are now taken again.
            self._write(step=steps_done + 1, session_log={"status": SessionLog.START})

    def after_step(self, terms: Mapping[str, float], learning_rate: float) -> None:
        self._step += 1
        self.record({"train/loss": sum(terms.values()), "train/learning_rate": learning_rate})
        self.record({f"loss_terms/{name}": value for name, value in terms.items()})

    def record(self, values: Mapping[str, float]) -> None:
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._write(step=self._step, summary={"value": scalars})

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _write(self, **fields: Any) -> None:
        if self._file:
            try:
                RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            except OSError as error:
                logger.warning("The curves end here, as %s cannot be written: %s", self._file.name, error.strerror)
                self.close()
