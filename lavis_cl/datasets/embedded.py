"""Images that stand inside a Parquet file or a data set. They are written into the cache, to be read as any others."""

import hashlib
from pathlib import Path

from lavis_cl.storage.files import replacing


def stored_apart(data: bytes, cache_dir: Path) -> Path:
    """A file with these bytes, which is named by their checksum."""
    sha256 = hashlib.sha256(data).hexdigest()
    path = cache_dir / "embedded" / sha256[:2] / sha256
    if not path.is_file() or path.stat().st_size != len(data):
        with replacing(path, durable=False) as temporary:
            temporary.write_bytes(data)
    return path
