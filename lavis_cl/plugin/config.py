"""The experiment that one of LAVIS's `Config` objects describes."""

from typing import Any

from lavis.common.config import Config
from lavis.common.registry import registry
from omegaconf import OmegaConf

from lavis_cl.config.project_file import naming_keys, read_project
from lavis_cl.config.settings import flattened
from lavis_cl.errors import UserError
from lavis_cl.runners.experiment import Experiment

# `init_distributed_mode` reads or sets the first six, and LAVIS's runner the last.
_LAVIS_KEYS = ("dist_url", "distributed", "world_size", "rank", "gpu", "dist_backend", "evaluate")


def snapshot(cfg: Config) -> dict[str, Any]:
    """Its values as typed, by dotted key, without those that only LAVIS reads."""
    values: Any = OmegaConf.to_container(cfg.config)
    ours = flattened({section: values[section] for section in ("model", "datasets", "run")})
    return {key: value for key, value in ours.items() if not _is_lavis_key(key)}


@naming_keys()
def experiment_of(cfg: Config) -> Experiment:
    """Its file and options are read again, by our rules. What the script has changed in `cfg` since then holds too."""
    as_loaded = snapshot(Config(cfg.args))
    registry.register("configuration", cfg)  # which the line above has replaced
    changes: Any = OmegaConf.create()
    now = snapshot(cfg)
    for key in as_loaded:
        if not any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in now):
            raise UserError(f"{key} was removed from cfg; give it a value, or remove it from the file and the options")
    for key, value in now.items():
        if key not in as_loaded or as_loaded[key] != value:
            OmegaConf.update(changes, key, value)
    project = read_project(cfg.args.cfg_path)
    for key in _LAVIS_KEYS:
        project.run.pop(key, None)
    options = [o for o in cfg._convert_to_dot_list(cfg.args.options) if not _is_lavis_key(o.partition("=")[0])]
    return Experiment(project, options, changes)


def _is_lavis_key(key: str) -> bool:
    return key.removeprefix("run.") in _LAVIS_KEYS
