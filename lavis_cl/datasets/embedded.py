"""Images that stand inside a Parquet file or a data set. They are written into the cache, to be read as any others."""

import hashlib
from pathlib import Path

from lavis_cl.storage.files import replacing


class EmbeddedImages:
    def __init__(self, folder: Path) -> None:
        self.paths: dict[str, Path] = {}  # by name
        self._folder = folder

    def add(self, data: bytes, stored_path: str | None) -> str:
        """Returns its name: the path that was stored with it, unless there is none or another image has it too."""
        sha256 = hashlib.sha256(data).hexdigest()
        path = self._folder / sha256[:2] / sha256
        if not path.is_file() or path.stat().st_size != len(data):
            with replacing(path, durable=False) as temporary:
                temporary.write_bytes(data)
        name = stored_path if stored_path and self.paths.get(stored_path, path) == path else sha256
        self.paths[name] = path
        return name
