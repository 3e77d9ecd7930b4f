"""A whole configuration, with defaults filled in and every key checked before anything is loaded."""

import inspect
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lavis.common.config import Config
from lavis.common.registry import registry
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lavis_cl.datasets.base import ContinualBuilder
from lavis_cl.datasets.unlabelled import unlabelled_source
from lavis_cl.errors import UserError, unknown
from lavis_cl.models.continual import ContinualModel
from lavis_cl.runners.project_file import read_project, registered
from lavis_cl.runners.settings import RunSettings
from lavis_cl.settings import parse_settings


class ContinualConfig(Config):
    """LAVIS's `Config` ignores misspelt keys, and picks a model's defaults before it applies `--options`."""

    def __init__(self, path: str | Path, options: Sequence[str] = ()) -> None:
        try:
            self._load(read_project(Path(path).expanduser(), options))
        except OmegaConfBaseException as error:
            raise UserError(f"{error.full_key or path}: {str(error).splitlines()[0]}") from None

    def _load(self, project: DictConfig) -> None:
        models, builders = registered("model", ContinualModel), registered("builder", ContinualBuilder)
        if str(project.model.get("arch")) not in models:
            raise unknown("model.arch", project.model.get("arch"), models)
        self.model_class: type[ContinualModel] = models[project.model.arch]
        self.model_class.default_config_path(project.model.get("model_type"))
        if len(project.datasets) != 1:
            raise UserError(f"the datasets section must name one benchmark, of: {', '.join(sorted(builders))}")
        (name,) = project.datasets
        if name not in builders:
            raise unknown("benchmark", name, builders)
        project.datasets[name] = project.datasets[name] or {}
        if not isinstance(project.datasets[name], DictConfig):
            raise UserError(f"datasets.{name} must be a section of keys; a folder goes in datasets.{name}.root")

        self.config = OmegaConf.merge(
            self.build_runner_config(project), self.build_model_config(project), self.build_dataset_config(project)
        )
        self.run = parse_settings(RunSettings, self.run_cfg, "run")
        self.config.run = asdict(self.run)
        self.output_dir = Path(self.run.output_dir).expanduser()
        self.model = self.model_class.parse_config(self.model_cfg)
        self.builder: ContinualBuilder = builders[name](self.datasets_cfg[name])
        self.image_processors = self._image_processors(f"datasets.{name}.vis_processor")

    def _image_processors(self, key: str) -> dict[str, dict[str, Any]]:
        """The LAVIS processor for `train` and for `eval`: the model's own, unless the data set names another."""
        processors: Any = OmegaConf.to_container(self.config.preprocess.vis_processor, resolve=True)
        for mode, chosen in self.builder.settings.vis_processor.items():
            if mode not in processors:
                raise unknown("key", mode, processors, prefix=f"{key}.")
            if not isinstance(chosen, dict):
                raise UserError(f"{key}.{mode} is a section; write {key}.{mode}.name={chosen}")
            processors[mode] |= chosen
            if (processor := registry.get_processor_class(processors[mode]["name"])) is None:
                raise unknown("processor", chosen["name"], registry.list_processors())
            known = ["name", *inspect.signature(processor).parameters]
            if "image_size" not in known:
                raise UserError(f"{key}.{mode}.name: '{processors[mode]['name']}' is not an image processor")
            if stray := chosen.keys() - known:
                raise unknown("key", min(stray), known, prefix=f"{key}.{mode}.")
            if processors[mode]["image_size"] != self.model.backbone.image_size:
                raise UserError(f"{key}.{mode}.image_size follows from model.image_size; set that instead")
        return processors

    def unlabelled_source(self) -> ContinualBuilder | None:
        """The second data set, if the method trains on one."""
        needed = self.model.method_class.needs_unlabelled
        return unlabelled_source(self.builder, self.model.method_name) if needed else None

    def sections(self) -> dict[str, Any]:
        """Every setting, as a project file would hold it."""
        datasets = {self.builder.NAME: asdict(self.builder.settings)}
        return {"model": self.model.as_section(), "datasets": datasets, "run": asdict(self.run)}
