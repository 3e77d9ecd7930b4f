"""What a run leaves in its output folder, apart from the checkpoints."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lavis.common.dist_utils import is_main_process

from lavis_cl.datasets.images import decode_image
from lavis_cl.datasets.shards import StoredImage
from lavis_cl.errors import UserError
from lavis_cl.files import guarding, remove, remove_leftovers, replacing
from lavis_cl.metrics.predictions import Prediction
from lavis_cl.models.checkpoint import FILES, Checkpoint
from lavis_cl.progress import is_first_process
from lavis_cl.runners.devices import barrier
from lavis_cl.settings import differences
from lavis_cl.stored import PHASE, StoredRun

THUMBNAIL_SIZE = (192, 192)
LOCK_SECONDS = 6  # the workers of a killed run hold its lock for up to five
_IN_PHASE = rf"pass_\d+_\w+\.json|step_\d{{9}}(/{FILES})?"
_ADVICE = "choose another run.output_dir, or delete this one"


class _LogCopy(logging.FileHandler):
    """A full disk is reported once, by the next write that matters, and not with a traceback for each line."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class RunFolder(StoredRun):
    """Every rank reads it, and the first rank writes."""

    _had_results = False

    def read_results(self) -> dict[str, Any] | None:
        return StoredRun(self.path).results if self.results_file.exists() else None

    def check_settings(self, config: dict[str, Any], method_file_sha256: str | None) -> None:
        """Refuses to go on with a run that was started with other settings."""
        if not self.results_file.exists():
            if Checkpoint.folders(self.path):
                raise UserError(f"{self.path} holds checkpoints but no results.json; {_ADVICE}")
            self.check_vacant()
            return
        results = self.results
        if "rescored_from" in results or self.is_evaluation:
            raise UserError(f"{self.path} holds the scores of another run; choose another run.output_dir")
        if changed := self.changed_settings(config):
            listed = "; ".join(f"{key} {text}" for key, text in changed.items())
            raise UserError(f"{self.path} holds a run with other settings ({listed}); {_ADVICE}")
        if results["method_file_sha256"] != method_file_sha256:
            raise UserError(f"{self.path} holds a run of another version of model.method_file; {_ADVICE}")

    def check_data(self, checksums: dict[str, Any]) -> None:
        if (results := self.read_results()) and (changed := differences(results["data_sha256"], checksums)):
            raise UserError(f"{self.path} holds a run on other data ({', '.join(changed)} changed); {_ADVICE}")

    def check_base(self, lineage: list[dict[str, Any]]) -> None:
        if (results := self.read_results()) and results.get("continued_from", []) != lineage:
            raise UserError(f"{self.path} holds a run that did not start from this run.continue_from; {_ADVICE}")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps a second run out of the folder, and this one from writing once the folder is no longer its own."""
        with ExitStack() as stack:
            if is_first_process():
                mark = self.claim()
                try:
                    stack.enter_context(FileLock(self.path / ".lock", timeout=LOCK_SECONDS))
                except Timeout:
                    raise UserError(f"another run is writing to {self.path}") from None
                # While the file is open, no new one can get its number on the disk.
                identity = os.fstat(stack.enter_context(mark.open("rb")).fileno())
                stack.enter_context(guarding(self.path, partial(self._check_held, mark, identity)))
                for name in (".", "checkpoints", "predictions", "progress", "thumbnails"):
                    remove_leftovers(self.path / name)
            yield

    def _check_held(self, mark: Path, identity: os.stat_result) -> None:
        if self.results_file.exists():
            self._had_results = True
        is_same = mark.exists() and os.path.samestat(mark.stat(), identity)
        if not is_same or self._had_results != self.results_file.exists():
            raise UserError(f"{self.path} was moved or deleted while the run was using it, so the run stops here")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Holds the folder, and copies the log into it."""
        with self.held(), ExitStack() as stack:
            if is_first_process():
                handler = stack.enter_context(closing(_LogCopy(self.path / "log.txt", encoding="utf-8")))
                handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
                logging.getLogger("lavis_cl").addHandler(handler)
                stack.callback(logging.getLogger("lavis_cl").removeHandler, handler)
            yield

    def progress(self, phase: str) -> Path:
        """The folder for the work in progress of one phase of the run. It may hold what an earlier attempt left."""
        return self.path / "progress" / phase

    def drop_progress(self, keep: Path | None = None) -> None:
        """Every rank calls it."""
        barrier()
        if is_main_process():
            for path in self.path.glob("progress/*"):
                if path != keep and re.fullmatch(PHASE, path.name):
                    remove(path, _IN_PHASE)
            if keep:
                remove_leftovers(keep)
            else:
                with suppress(OSError):  # it is absent, or holds files of the user's
                    (self.path / "progress").rmdir()
        barrier()

    def write_results(self, results: dict[str, Any]) -> None:
        if is_main_process():
            super().write_results(results)

    def write_predictions(self, stage: str, predictions: Sequence[Prediction]) -> None:
        if is_main_process():
            super().write_predictions(stage, predictions)

    def write_thumbnail(self, image: StoredImage) -> str:
        """A small copy for the report. Returns its path within the folder."""
        name = f"thumbnails/{image.sha256[:16]}.jpg"
        if is_main_process() and not (self.path / name).exists():
            picture = decode_image(image.read(), name)
            picture.thumbnail(THUMBNAIL_SIZE)
            with replacing(self.path / name) as temporary:
                picture.save(temporary, "JPEG", quality=90, subsampling=0)
        return name
