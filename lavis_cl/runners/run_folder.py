"""What a run leaves in its output folder, apart from the checkpoints."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lavis.common.dist_utils import is_main_process

from lavis_cl.datasets.images import decode_image
from lavis_cl.datasets.shards import StoredImage
from lavis_cl.errors import UserError
from lavis_cl.files import remove, remove_leftovers, replacing
from lavis_cl.metrics.predictions import Prediction
from lavis_cl.progress import is_first_process
from lavis_cl.reports.stored import FREE_KEYS, StoredRun
from lavis_cl.runners.devices import barrier
from lavis_cl.settings import differences, with_later_keys

THUMBNAIL_SIZE = (192, 192)
LOCK_SECONDS = 6  # the workers of a killed run hold its lock for up to five
_ADVICE = "choose another run.output_dir, or delete this one"


class RunFolder(StoredRun):
    """Every rank reads it, and the first rank writes."""

    def read_results(self) -> dict[str, Any] | None:
        return StoredRun(self.path).results if self.results_file.exists() else None

    def check_settings(self, config: dict[str, Any], method_file_sha256: str | None) -> None:
        """Refuses to go on with a run that was started with other settings."""
        if (results := self.read_results()) is None:
            if (self.path / "checkpoints").exists():
                raise UserError(f"{self.path} holds checkpoints but no results.json; {_ADVICE}")
            return
        changed = differences(with_later_keys(results["config"], config), config)
        keys = [key for key in changed if key.rpartition(".")[2] not in FREE_KEYS]
        if "model.method.name" in keys:  # another method has other keys, which need no listing
            keys = [key for key in keys if key == "model.method.name" or not key.startswith("model.method.")]
        if keys:
            listed = "; ".join(f"{key} {changed[key]}" for key in keys)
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
    def in_use(self) -> Iterator[None]:
        """Keeps a second run out of the folder, and copies the log into it."""
        with ExitStack() as stack:
            if is_first_process():
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / ".lock", timeout=LOCK_SECONDS))
                except Timeout:
                    raise UserError(f"another run is writing to {self.path}") from None
                for name in (".", "checkpoints", "predictions", "thumbnails"):
                    remove_leftovers(self.path / name)
                handler = stack.enter_context(closing(logging.FileHandler(self.path / "log.txt", encoding="utf-8")))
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
            for path in [path for path in self.path.glob("progress/*") if path != keep]:
                remove(path)
            if keep:
                remove_leftovers(keep)
            elif (self.path / "progress").exists():
                remove(self.path / "progress")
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
