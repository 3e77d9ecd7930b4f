"""Training curves for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path

from lavis.common.dist_utils import is_main_process


class Curves:
    """Steps count on across tasks. Without a folder, and on other ranks than the first, nothing is written."""

    def __init__(self, folder: Path | None, steps_done: int) -> None:
        self._step = steps_done
        self._writer = None
        if folder and is_main_process():
            from torch.utils.tensorboard import SummaryWriter  # slow to import

            # Hides what an interrupted run logged of the steps that are now taken again.
            self._writer = SummaryWriter(str(folder), purge_step=steps_done + 1)

    def after_step(self, terms: Mapping[str, float], learning_rate: float) -> None:
        self._step += 1
        self.record({"train/loss": sum(terms.values()), "train/learning_rate": learning_rate})
        self.record({f"loss_terms/{name}": value for name, value in terms.items()})

    def record(self, values: Mapping[str, float]) -> None:
        if self._writer:
            for tag, value in values.items():
                self._writer.add_scalar(tag, value, self._step)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
