"""A whole configuration, with defaults filled in and every key checked before anything is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lavis.common.config import Config
from omegaconf import DictConfig, OmegaConf

from lavis_cl.datasets.base import ContinualBuilder, continual_builders
from lavis_cl.datasets.processors import image_processors
from lavis_cl.datasets.unlabelled import unlabelled_source
from lavis_cl.errors import UserError, unknown
from lavis_cl.files import user_path
from lavis_cl.methods.registry import family
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.models.registry import model_class
from lavis_cl.models.settings import DEFAULT_METHOD
from lavis_cl.runners.project_file import naming_keys, read_options, read_project
from lavis_cl.runners.settings import RunSettings
from lavis_cl.settings import literal, parse_settings


class ContinualConfig(Config):
    """LAVIS's `Config` ignores misspelt keys, and picks a model's defaults before it applies `--options`."""

    @naming_keys()
    def __init__(self, project: str | Path | Mapping[str, Any], options: Sequence[str] = ()) -> None:
        """`project` is a YAML file, or its sections as plain values."""
        sections = DictConfig(literal(project)) if isinstance(project, Mapping) else read_project(project)
        self._load(self._apply(sections, read_options(sections, options)))

    def _apply(self, project: DictConfig, chosen: DictConfig) -> DictConfig:
        def find(key: str) -> Checkpoint | None:
            location = OmegaConf.select(chosen, key, default=OmegaConf.select(project, key))
            return Checkpoint.find(Path(str(location))) if location else None

        self.checkpoint = find("model.checkpoint")  # to score
        self.base = None if self.checkpoint else find("run.continue_from")  # to learn further tasks from
        if source := self.checkpoint or self.base:
            project.model.method = literal(source.project()["model"]["method"])
        if self.checkpoint:
            project.run.output_dir = literal(str(self.checkpoint.run_folder))
        in_file = OmegaConf.select(project, "model.method.name", default=DEFAULT_METHOD)
        # The settings beside a method's name are that method's own, so choosing another method drops them.
        name = OmegaConf.select(chosen, "model.method.name")
        if name not in (None, in_file):
            is_kin = family(name) == family(in_file) and isinstance(project.model.get("method"), DictConfig)
            project.model.method = project.model.method if is_kin else {}
            project.model.method.pop("router", None)
        return DictConfig(OmegaConf.merge(project, chosen))

    def _load(self, project: DictConfig) -> None:
        self.model_class, builders = model_class(project.model.get("arch")), continual_builders()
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
        self.config.run = literal(asdict(self.run))
        self.output_dir = user_path(self.run.output_dir)
        self.model = self.model_class.parse_config(self.model_cfg)
        learned = self.checkpoint.tasks if self.checkpoint else ()
        self.builder: ContinualBuilder = builders[name](self.datasets_cfg[name], learned=learned)
        root = getattr(self.builder, "root", None)
        self.data_root = root and str(root.absolute())  # where the data lay when the run began
        if self.builder.settings.text_processor:
            raise UserError(f"{self.builder.key}.text_processor is for LAVIS's own tasks; see model.question_cleaning")
        chosen, size = self.builder.settings.vis_processor, self.model.backbone.image_size
        self.image_processors = image_processors(chosen, size, f"{self.builder.key}.vis_processor")

    def unlabelled_source(self) -> ContinualBuilder | None:
        """The second data set, if the method trains on one."""
        needed = self.model.method_class.needs_unlabelled
        return unlabelled_source(self.builder, self.model.method_name) if needed else None

    def sections(self) -> dict[str, Any]:
        """Every setting, as a project file would hold it."""
        datasets = {self.builder.NAME: asdict(self.builder.settings)}
        return {"model": self.model.as_section(), "datasets": datasets, "run": asdict(self.run)}
