"""Opens a benchmark without reading its files again, for as long as they, the settings and our readers are the same.

One rank examines the files. The others only learn from it which shard folders to open.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from pydantic import BaseModel

from lavis_cl.datasets.base import Benchmark, ContinualBuilder, checksums_of
from lavis_cl.datasets.checksums import FileChecksums, stamp_at
from lavis_cl.datasets.selection import Counts
from lavis_cl.datasets.shards import ShardSet
from lavis_cl.errors import UserError
from lavis_cl.ranks import barrier, from_first_rank, get_world_size, is_first_process
from lavis_cl.storage.files import parse_stored, read_checksummed, write_checksummed
from lavis_cl.storage.results import BenchmarkInfo, Checksums

T = TypeVar("T")
FORMAT_VERSION = 1
Folders = dict[str, dict[str, str]]  # by split and task, within the cache


class _Listing(BaseModel):
    """What a builder made of its files."""

    info: BenchmarkInfo
    compositional_scorers: dict[str, str]
    folders: Folders
    counts: Counts
    warnings: list[str]
    sources: dict[str, str]  # the stamp of each file that was read or looked for
    images: dict[str, str | None]  # the checksum of each


def open_benchmark(
    builder: ContinualBuilder, eval_split: str, on_counts: Callable[[BenchmarkInfo, Counts], None] = lambda *_: None
) -> Benchmark:
    """Every rank calls it. `on_counts` is told of the questions before any shard is built."""

    def examine() -> tuple[Folders, _Listing]:
        listing = _current_listing(builder, eval_split, on_counts)
        return listing.folders, listing.model_copy(update={"images": {}})

    splits, listing = open_shards(builder.cache_dir, examine)
    return Benchmark(
        listing.info, builder.tasks, builder.scorer, listing.compositional_scorers, splits, builder.cache_dir
    )


def open_shards(cache_dir: Path, build: Callable[[], tuple[Folders, T]]) -> tuple[dict[str, dict[str, ShardSet]], T]:
    """The first rank builds. Another builds too only if it lacks those folders, as on a node with its own cache."""

    def opened(folders: Folders) -> dict[str, dict[str, ShardSet]]:
        return {split: {task: ShardSet(cache_dir / name) for task, name in of.items()} for split, of in folders.items()}

    def build_first(lock: ExitStack) -> tuple[Folders, T, Checksums]:
        with lock:
            folders, other = build()
        return folders, other, checksums_of(opened(folders))

    with ExitStack() as held:
        if get_world_size() > 1:  # building can outlast the time limit of the process group, and a lock has none
            if is_first_process():
                _lock(held, cache_dir)
            barrier()
            if not is_first_process():
                _lock(held, cache_dir)
                held.close()
        folders, other, checksums = from_first_rank(partial(build_first, held))
    splits = opened(folders if _exist(cache_dir, folders) else build()[0])
    if checksums_of(splits) != checksums:
        raise UserError("this rank's copy of the data differs from the first rank's")
    return splits, other


def _lock(held: ExitStack, cache_dir: Path) -> None:
    with suppress(OSError):  # in a read-only cache there is nothing to build
        held.enter_context(FileLock(cache_dir / "listings" / ".lock"))


def folders_of(splits: dict[str, dict[str, ShardSet]], cache_dir: Path) -> Folders:
    return {
        s: {t: shards.folder.relative_to(cache_dir).as_posix() for t, shards in of.items()} for s, of in splits.items()
    }


def _current_listing(
    builder: ContinualBuilder, eval_split: str, on_counts: Callable[[BenchmarkInfo, Counts], None]
) -> _Listing:
    settings = {key: value for key, value in asdict(builder.settings).items() if key != "cache_dir"}
    asked = [_code_sha256(), builder.key, settings, builder.reading(), eval_split, Path.home()]
    name = hashlib.sha256(json.dumps(asked, default=str).encode()).hexdigest()[:16]
    path, files = builder.cache_dir / "listings" / f"{builder.NAME}-{name}.json", builder.file_checksums()
    is_ours = type(builder).__module__.startswith("lavis_cl.")  # another may read files that it does not watch
    if is_ours and (listing := _if_current(path, builder.cache_dir, files)):
        for warning in listing.warnings:
            builder.warn(warning)
        on_counts(listing.info, listing.counts)
        return listing
    chosen = builder.select(eval_split)
    on_counts(builder.info(eval_split), chosen.counts())
    files.used.clear()
    built = builder.build_benchmark(chosen, files)
    listing = _Listing(
        info=built.info,
        compositional_scorers=built.compositional_scorers,
        folders=folders_of(built.splits, builder.cache_dir),
        counts=chosen.counts(),
        warnings=list(builder.warnings),
        sources=builder.sources,
        images=files.of(sorted(files.used)),
    )
    stored = {"format_version": FORMAT_VERSION} | listing.model_dump(mode="json")
    with suppress(OSError):  # a cache that others have filled may be read-only
        write_checksummed(path, stored)
    return _Listing.model_validate(stored)  # as a later start will find it


def _if_current(path: Path, cache_dir: Path, files: FileChecksums) -> _Listing | None:
    try:
        listing = parse_stored(_Listing, read_checksummed(path, FORMAT_VERSION), path)
    except UserError:
        return None
    is_same = all(stamp_at(Path(source)) == then for source, then in listing.sources.items())
    is_same = is_same and _exist(cache_dir, listing.folders) and None not in listing.images.values()
    return listing if is_same and files.of(listing.images) == listing.images else None


def _exist(cache_dir: Path, folders: Folders) -> bool:
    return all((cache_dir / name).is_dir() for by_task in folders.values() for name in by_task.values())


@cache
def _code_sha256() -> str:
    """Researchers edit the readers, and must then get what the edited ones read."""
    package = Path(__file__).parents[1]
    code = sorted(path for folder in ("datasets", "metrics") for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in [*code, package / "seeds.py"])).hexdigest()
