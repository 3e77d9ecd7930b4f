"""Puts the steps, the disk space, the GPU memory and the time of a run together.

A plan assumes an empty cache, and under `run.auto_length` the most steps. For BLIP, VL-T5 and a BLIP-2 from the hub, it
knows the memory and the sizes of features and checkpoints only once the weights are downloaded. The memory leaves out
CUDA's own overhead and the logits that `der` stores. The time leaves out imports, snapshots, the report and the ranks'
communication.
"""

import tempfile
import time
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from lavis_cl.backbones.downloads import Download
from lavis_cl.datasets.sources import load_ahead
from lavis_cl.errors import UserError
from lavis_cl.experiments.driver import build_model
from lavis_cl.experiments.planning import disk
from lavis_cl.experiments.planning.dry_run import dry_run, weightless_model
from lavis_cl.experiments.planning.hollow import Hollow
from lavis_cl.experiments.planning.memory import Fit, GpuMemory, fit, gpu_memory, least_sizes
from lavis_cl.experiments.planning.timing import Timing, silenced, time_run
from lavis_cl.experiments.planning.workload import Workload
from lavis_cl.models.devices import choose_device, choose_dtype
from lavis_cl.models.settings import ModelSettings
from lavis_cl.runners.config import Config


@dataclass
class TaskPlan:
    name: str
    samples: int
    steps: int  # on these samples. A method may add some of its own.
    scored: int


@dataclass
class Space:
    place: Path
    gb: float | None  # or `Plan.why_unknown` has the reason


@dataclass
class Plan:
    downloads: list[Download]
    precision: str
    tasks: list[TaskPlan] = field(default_factory=list)
    disk: dict[str, Space] = field(default_factory=dict)
    timing: Timing | None = None
    memory: GpuMemory | None = None
    batch_sizes: dict[str, int] = field(default_factory=dict)  # to state the memory for
    fit: Fit | None = None
    why_unknown: str = ""


@dataclass
class _Sizes:
    """What only the model can tell."""

    task_sets: list[list[str]]
    feature_bytes: list[float]  # of each cache
    checkpoint_bytes: list[int]  # of each task


def make_plan(config: Config, ranks: int, timed: bool, gpu_gb: float | None = None) -> Plan:
    """For a first run, from an empty cache. It leaves no file but those that it downloads of the model."""
    run, cache, started = config.run, config.data.cache_dir, time.perf_counter()
    work = Workload(config, ranks)
    reading = time.perf_counter() - started
    downloads = [download for download in config.model.downloads if not download.is_done]
    plan = Plan(downloads, str(_likely_dtype(config)).removeprefix("torch."), batch_sizes=least_sizes(work))
    with tempfile.TemporaryDirectory() as scratch:
        shard_bytes, shard_seconds = disk.shard_cost(work, Path(scratch))
        if timed:
            sizes: _Sizes | None = _add_timing(plan, config, work, Path(scratch), reading + shard_seconds)
        else:
            sizes = _add_memory(plan, config, work, gpu_gb)
    for tasks in sizes.task_sets if sizes else [[task] for task in work.tasks]:
        samples, scored = (sum(len(part.records) for part in work.of(s, tasks)) for s in ("train", run.eval_split))
        plan.tasks.append(TaskPlan(" + ".join(tasks), samples, work.steps(tasks), scored))
    features_gb = disk.cached_bytes(config, sizes.feature_bytes) / 1e9 if sizes else None
    checkpoints_gb = disk.checkpoint_bytes(sizes.checkpoint_bytes, run.keep_checkpoints) / 1e9 if sizes else None
    plan.disk = {
        "shards": Space(cache / "shards", shard_bytes / 1e9),
        "features": Space(cache / "features", features_gb),
        "checkpoints": Space(config.output_dir, checkpoints_gb),
    }
    return plan


def _add_timing(plan: Plan, config: Config, work: Workload, scratch: Path, seconds_so_far: float) -> _Sizes:
    started = time.perf_counter()
    load_ahead(work.images.values())
    model = build_model(config)
    start = seconds_so_far + time.perf_counter() - started
    task_sets, features = model.method.task_sets(work.tasks), disk.feature_bytes(config, work, model)
    cached = disk.cached_bytes(config, features) / sum(features) if features else 0.0
    timing = time_run(config, work, model, scratch, cached)
    plan.timing = replace(timing, seconds={"start": start} | timing.seconds)
    return _Sizes(task_sets, features, timing.checkpoint_bytes)


def _add_memory(plan: Plan, config: Config, work: Workload, gpu_gb: float | None) -> _Sizes | None:
    """The rest of a plan is of use even where this fails."""
    settings, missing = config.model, {download.source for download in plan.downloads}
    needed = set(settings.method_class.weight_sources(settings.method).values())
    if not settings.backbone_class.stand_in(settings.backbone):
        needed |= set(settings.weight_sources.values())
    if needed & missing:
        plan.why_unknown = "the weights have not been fetched"
        return None
    try:
        plan.memory, sizes = _from_shapes(config, work, settings)
    except UserError as error:
        if not missing:  # the run would stop for the same reason
            raise
        plan.why_unknown = str(error)
        return None
    except Exception as error:  # a user's method or backbone may need real numbers
        plan.why_unknown = f"the model does not run without its weights ({type(error).__name__}: {error})"
        return None
    if gpu_gb:
        plan.fit = fit(plan.memory, gpu_gb, settings, work, lambda other: _from_shapes(config, work, other)[0])
    return sizes


def _from_shapes(config: Config, work: Workload, settings: ModelSettings) -> tuple[GpuMemory, _Sizes]:
    with Hollow() as hollow, silenced(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # as of clusters among vectors that are all zero
        model = weightless_model(settings, _likely_dtype(config))
        features = disk.feature_bytes(config, work, model)
        dry = dry_run(model, hollow, work, config.image_processors["train"])
    sizes = _Sizes(model.method.task_sets(work.tasks), features, disk.task_checkpoints(work, model.method, dry))
    return gpu_memory(model, settings, dry), sizes


def _likely_dtype(config: Config) -> torch.dtype:
    """A project for GPUs is often planned on a login node that has none."""
    run = config.run
    if torch.cuda.is_available() or run.device == "cpu" or run.cpu_fallback:
        return choose_dtype(run.precision, choose_device(run.device, cpu_fallback=True))
    return torch.float32 if run.precision == "fp32" else torch.bfloat16
