"""A packed model: a checkpoint's two files, a model card, and `packed.json`.

The checkpoint has lost all that names a local file. In `packed.json`, `base_models` gives the `name` and `revision` on
the hub for each key of the `model` section that names a model there. The card is never read, so you may edit it.
"""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from lavis_cl.config.paths import HUB_NAME
from lavis_cl.storage.files import parse_stored, read_checksummed, write_checksummed
from lavis_cl.storage.results import Revision

FORMAT_VERSION = 1
MANIFEST = "packed.json"


class BaseOnHub(BaseModel, frozen=True):
    name: Annotated[str, Field(pattern=f"^{HUB_NAME}$")]
    revision: Revision


class Manifest(BaseModel, frozen=True):
    base_models: dict[str, BaseOnHub]  # by the key of the `model` section that names it

    def write(self, folder: Path) -> None:
        write_checksummed(folder / MANIFEST, {"format_version": FORMAT_VERSION} | self.model_dump())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return parse_stored(cls, read_checksummed(folder / MANIFEST, FORMAT_VERSION), folder / MANIFEST)
