"""The part of `results.json` that says what was run, so that two results can be compared."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

from lavis_cl.datasets.base import Benchmark
from lavis_cl.models.continual import ContinualModel
from lavis_cl.plugins import file_sha256
from lavis_cl.runners.config import ContinualConfig
from lavis_cl.version import VERSION


def data_checksums(benchmark: Benchmark) -> dict[str, dict[str, str]]:
    return {
        split: {task: shards.manifest["content_sha256"] for task, shards in by_task.items()}
        for split, by_task in benchmark.splits.items()
    }


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # LAVIS is often run from a checkout on the path
        return None


def provenance(config: ContinualConfig, benchmark: Benchmark, model: ContinualModel) -> dict[str, Any]:
    sections = config.sections()
    packages = ("salesforce-lavis", "torch", "transformers", "peft")
    return {
        "tasks": benchmark.tasks,
        "benchmark": benchmark.about,
        "split": config.run.eval_split,
        "scorer": benchmark.scorer,
        "compositional_scorers": benchmark.compositional_scorers,
        "seed": config.run.seed,
        "method": sections["model"]["method"],
        "method_file_sha256": file_sha256(config.model.method_class),
        "backbone": {
            "arch": config.model.arch,
            "model_type": config.model.model_type,
            "note": config.model.backbone.note,
            "weights": model.BACKBONE.weight_sources(config.model.backbone),
            "fingerprint": model.backbone.fingerprint,
            "precision": str(model.dtype).removeprefix("torch."),
            **model.backbone_code,
        },
        "sample_counts": {
            split: {task: len(shards) for task, shards in by_task.items()}
            for split, by_task in benchmark.splits.items()
        },
        "data_sha256": data_checksums(benchmark),
        "data_root": config.data_root,
        "versions": {"lavis-cl": VERSION, **{package: _version(package) for package in packages}},
        "config": sections,
        "continued_from": config.base.lineage if config.base else [],
    }
