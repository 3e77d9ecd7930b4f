"""Evaluation by LAVIS's own `vqa` and `gqa` tasks, from an ordinary LAVIS YAML. LAVIS's runner needs a GPU."""

import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lavis.common.config import Config
from lavis.common.dist_utils import get_rank, get_world_size
from lavis.common.registry import registry
from lavis.tasks import setup_task
from omegaconf import MISSING, DictConfig, OmegaConf
from torch.utils.data import DataLoader, DistributedSampler

from lavis_cl.datasets.base import continual_builders
from lavis_cl.errors import UserError, unknown
from lavis_cl.metrics.answers import fewest_references
from lavis_cl.models.native import checkpoint_of
from lavis_cl.models.registry import MODELS, model_class
from lavis_cl.runners.devices import choose_device, choose_dtype, process_group
from lavis_cl.runners.fairness import check_fair
from lavis_cl.runners.project_file import naming_keys, read_options, read_project
from lavis_cl.runners.settings import DeviceSettings
from lavis_cl.seeds import seed_everything, short_hash
from lavis_cl.settings import as_dict, parse_settings, require

TASKS = ("vqa", "gqa")
_FOR_THE_TASK = ("task", "num_beams", "max_len", "min_len", "inference_method", "num_ans_candidates", "prompt")
# They stand in LAVIS's files, and either concern training or are the launcher's to decide.
_IGNORED = (
    *("evaluate", "world_size", "dist_url", "distributed", "use_dist_eval_sampler", "runner", "resume_ckpt_path"),
    *("batch_size_train", "train_splits", "valid_splits", "max_epoch", "accum_grad_iters", "amp", "weight_decay"),
    *("lr_sched", "init_lr", "min_lr", "warmup_lr", "warmup_steps", "lr_decay_rate"),
)
logger = logging.getLogger(__name__)


@dataclass
class NativeSettings(DeviceSettings):
    output_dir: str = MISSING
    test_splits: list[str] = field(default_factory=list)
    cache_root: str | None = None  # where the data sets' relative paths start; by default LAVIS's own

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self.test_splits) > 0, "test_splits must name a split, such as [val]")


@naming_keys()
def is_native(path: str | Path, options: Sequence[str]) -> bool:
    project = read_project(path)
    return OmegaConf.select(read_options(project, options), "run.task", default=project.run.get("task")) in TASKS


class NativeConfig(Config):
    @naming_keys()
    def __init__(self, path: str | Path, options: Sequence[str]) -> None:
        project = read_project(path)
        project = DictConfig(OmegaConf.merge(project, read_options(project, options)))
        arch = project.model.get("arch")
        is_stock = arch not in MODELS and registry.get_model_class(arch)
        self.checkpoint = None if is_stock else checkpoint_of(project.model)
        if self.checkpoint:
            model = {"model": OmegaConf.merge(self.checkpoint.project()["model"], project.model)}
        elif is_stock:
            model = self.build_model_config(project)
        else:
            raise UserError("model.checkpoint is not set; add --options model.checkpoint=RUN_FOLDER")
        if len(project.datasets) != 1:
            raise UserError("the datasets section must name one data set")
        (self.dataset,) = project.datasets
        if not registry.get_builder_class(self.dataset):
            raise unknown("data set", self.dataset, registry.list_datasets())
        self.config = OmegaConf.merge(self.build_runner_config(project), model, self.build_dataset_config(project))
        self.run = parse_settings(NativeSettings, self.run_cfg, "run", other_keys=(*_FOR_THE_TASK, *_IGNORED))
        if not OmegaConf.select(self.datasets_cfg[self.dataset], "vis_processor.eval"):
            raise UserError(f"datasets.{self.dataset}.vis_processor.eval is not set")
        if self.dataset in continual_builders():
            self._check_ours()
        else:
            self._check_stock()
        named = short_hash((as_dict(self.config), self.checkpoint and self.checkpoint.about))
        self.output_dir = Path(self.run.output_dir).expanduser() / f"{self.run_cfg.task}_{named}"

    def _check_ours(self) -> None:
        builder = continual_builders()[self.dataset](self.datasets_cfg[self.dataset])
        if self.run_cfg.task != (task := "vqa" if fewest_references(builder.scorer) > 1 else "gqa"):
            raise UserError(f"the answers of {builder.key} need run.task={task}")
        if self.checkpoint:
            for split in self.run.test_splits:
                check_fair(self.checkpoint, builder, split)

    def _check_stock(self) -> None:
        """Also drops the splits that are not scored, or LAVIS would download and read them."""
        if self.checkpoint and any(run["benchmark"]["disjoint_answers"] for run in self.checkpoint.lineage):
            raise UserError(f"{self.checkpoint.folder} learned disjoint answers, which LAVIS's data sets do not have")
        files = self.datasets_cfg[self.dataset].build_info.annotations
        for split in set(files) - set(self.run.test_splits):
            del files[split]


def evaluate(config: NativeConfig) -> dict[str, Any]:
    """LAVIS's metrics by split, on the first rank. What LAVIS prints on the way goes to the error stream."""
    run, device = config.run, choose_device(config.run.device)
    paths = {"output_dir": config.output_dir, "result_dir": config.output_dir / "result"}
    paths |= {"cache_root": Path(run.cache_root).expanduser().absolute()} if run.cache_root else {}
    registered = patch.dict(registry.mapping["paths"], {name: str(path) for name, path in paths.items()})
    with process_group(device), registered, redirect_stdout(None if get_rank() else sys.stderr):
        seed_everything(run.seed, "model")
        task = setup_task(config)
        datasets = task.build_datasets(config)[config.dataset]
        for split in set(run.test_splits) - datasets.keys():
            raise unknown("run.test_splits entry", split, datasets)
        model, metrics = _model(config, task, device), {}
        paths["result_dir"].mkdir(parents=True, exist_ok=True)
        for split in run.test_splits:
            data = datasets[split]
            share: Any = DistributedSampler(data, get_world_size(), get_rank(), shuffle=False)
            loader = DataLoader(
                data, run.batch_size_eval, sampler=share, num_workers=run.num_workers, collate_fn=data.collater
            )
            task.before_evaluation(model=model, dataset=data)
            with torch.no_grad():
                answers = task.evaluation(model, loader, cuda_enabled=device.type == "cuda")
            metrics[split] = task.after_evaluation(val_result=answers, split_name=split)
    logger.info("Wrote %s", config.output_dir)
    return metrics


def _model(config: NativeConfig, task: Any, device: torch.device) -> torch.nn.Module:
    if config.checkpoint:
        dtype = choose_dtype(config.run.precision, device)
        return model_class(config.model_cfg.arch).trained(as_dict(config.model_cfg), device, dtype)
    model = task.build_model(config).to(device).eval()
    return model.float() if device.type == "cpu" else model
