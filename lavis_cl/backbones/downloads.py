"""Which of a backbone's weights are not on this machine yet, and fetching them without building the model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from lavis_cl.backbones.hub import WEIGHT_FILES
from lavis_cl.backbones.weights import download, download_path, is_url, locate
from lavis_cl.errors import UserError
from lavis_cl.storage.files import read_json

_SMALL_FILES = (".json", ".txt", ".model", ".jinja")  # configurations, tokenizers and chat templates


@dataclass(frozen=True)
class Download:
    source: str  # a URL or a hub name
    with_weights: bool  # or only the configuration and tokenizer

    @property
    def place(self) -> Path:
        return download_path(self.source) if is_url(self.source) else Path(hub.constants.HF_HUB_CACHE)

    @property
    def is_done(self) -> bool:
        if is_url(self.source):
            return self.place.exists()
        if not isinstance(config := hub.try_to_load_from_cache(self.source, "config.json"), str):
            return False
        return not self.with_weights or any(_holds(Path(config).parent, name) for name in WEIGHT_FILES)

    def fetch(self) -> None:
        try:
            if is_url(self.source):
                download(self.source)
            else:
                hub.snapshot_download(self.source, allow_patterns=self._wanted(hub.list_repo_files(self.source)))
        except Exception as error:  # each release of the hub's client has its own kinds
            raise UserError(f"cannot fetch {self.source}: {' '.join(str(error).split())[:300]}") from None

    def _wanted(self, files: list[str]) -> list[str]:
        kind = ".safetensors" if any(name.endswith(".safetensors") for name in files if "/" not in name) else ".bin"
        endings = (*_SMALL_FILES, kind) if self.with_weights else _SMALL_FILES
        return [name for name in files if "/" not in name and name.endswith(endings)]


def _holds(folder: Path, name: str) -> bool:
    if (index := folder / f"{name}.index.json").exists():
        return all((folder / shard).exists() for shard in read_json(index)["weight_map"].values())
    return (folder / name).exists()


def downloads(sources: Mapping[str, str], random_weights: bool) -> list[Download]:
    """From `weight_sources`, less what is a file or folder."""
    remote: dict[str, bool] = {}
    for key, source in sources.items():
        if not os.path.exists(locate(source)):
            remote[source] = remote.get(source, False) or not (random_weights or key == "tokenizer")
    return [Download(*item) for item in remote.items()]
