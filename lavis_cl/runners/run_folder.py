"""What a run leaves in its output folder, apart from the checkpoints."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lavis.common.dist_utils import main_process

from lavis_cl.datasets.images import decode_image
from lavis_cl.datasets.shards import StoredImage
from lavis_cl.errors import UserError
from lavis_cl.files import read_versioned, replacing, write_json
from lavis_cl.progress import is_first_process
from lavis_cl.settings import differences
from lavis_cl.tasks.continual_vqa import Prediction

FORMAT_VERSION = 1
THUMBNAILS_PER_TASK = 4
THUMBNAIL_SIZE = (192, 192)
# These change where or how fast a run works, and none of its numbers.
_FREE_KEYS = ("output_dir", "num_workers", "feature_cache_gb", "cache_dir", "images_per_shard")
_ADVICE = "choose another run.output_dir, or delete this one"


class RunFolder:
    """Every rank reads it, and the first rank writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results_file = path / "results.json"

    def read_results(self) -> dict[str, Any] | None:
        return read_versioned(self.results_file, FORMAT_VERSION) if self.results_file.exists() else None

    def check_settings(self, config: dict[str, Any]) -> None:
        """Refuses to go on with a run that was started with other settings."""
        if (results := self.read_results()) is None:
            if (self.path / "checkpoints").exists():
                raise UserError(f"{self.path} holds checkpoints but no results.json; {_ADVICE}")
            return
        changed = differences(results["config"], config)
        keys = [key for key in changed if key.rpartition(".")[2] not in _FREE_KEYS]
        if "model.method.name" in keys:  # another method has other keys, which need no listing
            keys = [key for key in keys if key == "model.method.name" or not key.startswith("model.method.")]
        if keys:
            listed = "; ".join(f"{key} {changed[key]}" for key in keys)
            raise UserError(f"{self.path} holds a run with other settings ({listed}); {_ADVICE}")

    def check_data(self, checksums: dict[str, Any]) -> None:
        if (results := self.read_results()) and (changed := differences(results["data_sha256"], checksums)):
            raise UserError(f"{self.path} holds a run on other data ({', '.join(changed)} changed); {_ADVICE}")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps a second run out of the folder, and copies the log into it."""
        with ExitStack() as stack:
            if is_first_process():
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / ".lock", timeout=0))
                except Timeout:
                    raise UserError(f"another run is writing to {self.path}") from None
                handler = stack.enter_context(closing(logging.FileHandler(self.path / "log.txt", encoding="utf-8")))
                handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
                logging.getLogger("lavis_cl").addHandler(handler)
                stack.callback(logging.getLogger("lavis_cl").removeHandler, handler)
            yield

    @main_process
    def write_results(self, results: dict[str, Any]) -> None:
        write_json(self.results_file, {"format_version": FORMAT_VERSION, **results})

    @main_process
    def write_predictions(self, stage: str, predictions: Mapping[str, Sequence[Prediction]]) -> None:
        path = self.path / "predictions" / f"{stage}.jsonl"
        with replacing(path) as temporary, temporary.open("w") as file:
            file.writelines(json.dumps(asdict(p)) + "\n" for group in predictions.values() for p in group)

    @main_process
    def write_thumbnails(self, predictions: Sequence[Prediction], images: Mapping[str, StoredImage]) -> dict[str, str]:
        """Small copies of the first wrongly answered images. Returns image name -> path within the run."""
        paths = {}
        for name in [p.image for p in predictions if p.score == 0][:THUMBNAILS_PER_TASK]:
            picture = decode_image(images[name].read(), name)
            picture.thumbnail(THUMBNAIL_SIZE)
            paths[name] = f"thumbnails/{images[name].sha256[:16]}.jpg"
            with replacing(self.path / paths[name]) as temporary:
                picture.save(temporary, "JPEG", quality=90)
        return paths
