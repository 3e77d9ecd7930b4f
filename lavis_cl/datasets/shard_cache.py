"""Shard folders, named by a hash of what goes into them, and built on first use."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from lavis_cl.datasets.images import ImageSource
from lavis_cl.datasets.records import Record
from lavis_cl.datasets.shards import FORMAT_VERSION, ShardSet, write_shards
from lavis_cl.storage.files import remove_leftovers


class ShardRequest(NamedTuple):
    split: str
    task: str
    records: Sequence[Record]
    images: ImageSource


def cached_shards(
    cache_dir: Path, benchmark: str, requests: Sequence[ShardRequest], images_per_shard: int
) -> dict[str, dict[str, ShardSet]]:
    """split -> task -> shards. Every rank may call this: a lock makes one of them write."""
    hashes = [_hash_inputs(request, images_per_shard) for request in requests]  # finds missing images first
    built: dict[str, dict[str, ShardSet]] = {}
    for (split, task, records, images), inputs in zip(requests, hashes, strict=True):
        name = re.sub(r"\W", "_", task)[:40]
        folder = cache_dir / "shards" / benchmark / f"{split}-{name}-{inputs[:16]}"
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.parent / ".lock"):
                if not folder.exists():
                    remove_leftovers(folder.parent)
                    origin = {"benchmark": benchmark, "split": split, "task": task, "inputs_sha256": inputs}
                    write_shards(folder, records, images.read, images_per_shard, **origin)
        built.setdefault(split, {})[task] = ShardSet(folder)
    return built


def _hash_inputs(request: ShardRequest, images_per_shard: int) -> str:
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, images_per_shard, request.task]).encode())
    for r in request.records:
        digest.update(json.dumps([r.id, r.image, r.question, r.answers, r.combines, r.group, r.category]).encode())
    for image in sorted({record.image for record in request.records}):
        digest.update(json.dumps(request.images.stamp(image)).encode())
    return digest.hexdigest()
