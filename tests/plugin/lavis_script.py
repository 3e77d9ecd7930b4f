"""A training script made of LAVIS's own steps. Only the import of `lavis_cl` is ours."""

import argparse
import os

import torch.distributed as dist
from lavis import tasks
from lavis.common.config import Config
from lavis.common.dist_utils import init_distributed_mode
from lavis.common.registry import registry
from lavis.common.utils import now

import lavis_cl  # noqa: F401


def configure(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--cfg-path", required=True)
    parser.add_argument("--options", nargs="+")
    return Config(parser.parse_args(arguments))


def build_runner(cfg):
    task = tasks.setup_task(cfg)
    datasets = task.build_datasets(cfg)
    model = task.build_model(cfg)
    runner = registry.get_runner_class(cfg.run_cfg.get("runner", "runner_base"))
    return runner(cfg=cfg, job_id=now(), task=task, model=model, datasets=datasets)


if __name__ == "__main__":  # under the launcher, where LAVIS's own `init_distributed_mode` would need NCCL
    dist.init_process_group("gloo")
    del os.environ["RANK"], os.environ["WORLD_SIZE"]  # so that nothing but the group tells a rank its place
    configuration = configure()
    init_distributed_mode(configuration.run_cfg)
    build_runner(configuration).train()
    dist.barrier()
