"""LAVIS's task interface. It builds the data and the model for the runner."""

from typing import Any

from lavis.common.config import Config
from lavis.common.registry import registry
from lavis.tasks.base_task import BaseTask

from lavis_cl.datasets.base import Benchmark
from lavis_cl.errors import UserError
from lavis_cl.models.continual import ContinualModel
from lavis_cl.plugin.config import experiment_of, snapshot
from lavis_cl.runners import driver
from lavis_cl.runners.experiment import Experiment


@registry.register_task("continual_vqa")
class ContinualVQATask(BaseTask):
    _settled: tuple[dict[str, Any], Experiment] | None = None

    def experiment(self, cfg: Config) -> Experiment:
        """Settled on first use, so that the data, the model and the runner cannot follow different settings."""
        self._settled = self._settled or (snapshot(cfg), experiment_of(cfg))
        then, now = self._settled[0], snapshot(cfg)
        if changed := [key for key in then | now if then.get(key) != now.get(key)]:
            raise UserError(f"{changed[0]} was changed after the data or the model was built; change it before")
        return self._settled[1]

    def build_datasets(self, cfg: Config) -> dict[str, Benchmark]:
        """By the benchmark's name, its shards for each split and task."""
        experiment = self.experiment(cfg)
        build = driver.evaluation_data if experiment.checkpoint else driver.training_data
        return {experiment.builder.NAME: build(experiment)}

    def build_model(self, cfg: Config) -> ContinualModel:
        """On this rank's device, and before its first task. The runner loads any checkpoint."""
        experiment = self.experiment(cfg)
        return driver.build_model(experiment, registry.get_model_class(experiment.model.arch))
