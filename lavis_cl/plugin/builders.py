"""Our benchmarks as LAVIS's builders, for its own tasks and models."""

import io
from typing import Any

import yaml
from lavis.common.registry import registry
from lavis.datasets.builders import dataset_zoo
from lavis.datasets.builders.base_dataset_builder import BaseDatasetBuilder, load_dataset_config

from lavis_cl.datasets.base import ContinualBuilder
from lavis_cl.datasets.images import ImageSource
from lavis_cl.datasets.selection import SPLITS
from lavis_cl.errors import UserError, unknown
from lavis_cl.metrics.answers import fewest_references, normalize_or_keep
from lavis_cl.plugin.datasets import ScoredQuestions, TrainingQuestions


class LavisBuilder(ContinualBuilder, BaseDatasetBuilder):
    DATASET_CONFIG_DICT = dict.fromkeys(["default"])

    def __init__(self, cfg: Any = None) -> None:
        cfg = load_dataset_config(cfg or self.default_config_path()) if cfg is None or isinstance(cfg, str) else cfg
        BaseDatasetBuilder.__init__(self, cfg)
        ContinualBuilder.__init__(self, cfg)

    @classmethod
    def default_config_path(cls, type: str = "default") -> io.StringIO:
        """LAVIS only ever passes it to `OmegaConf.load`. The other defaults are those of the `Settings`."""
        if type not in cls.DATASET_CONFIG_DICT:
            raise unknown(f"datasets.{cls.NAME}.type", type, cls.DATASET_CONFIG_DICT)
        return io.StringIO(yaml.safe_dump({"datasets": {cls.NAME: {"data_type": "images"}}}))

    def build_datasets(self) -> dict[str, Any]:
        """For LAVIS's own tasks and models: by split, with all tasks together. `val` is there if the source has one."""
        self.build_processors()
        chosen, splits = self.select(), {}
        self.check(chosen, ["test"])
        if self.record_kinds or self.instructions:
            kinds = " and ".join(sorted(self.record_kinds)) or "their own instructions"
            raise UserError(f"{self.key} has questions with {kinds}, which LAVIS's own tasks cannot take")
        for split in ("train", "test") if self.held_out else SPLITS:
            if by_id := {r.id: r for task in self.tasks for r in chosen.records.get((split, task), ())}:
                splits[split] = list(by_id.values())
        train = splits.pop("train", [])
        datasets: dict[str, Any] = {"train": TrainingQuestions(train, *self._reading("train"))}
        for split, records in splits.items():
            datasets[split] = ScoredQuestions(records, sorted({r.target for r in train}), *self._reading("eval"))
            if fewest_references(self.scorer) > 1:
                # LAVIS's evaluator normalises the answer alone, so the other half of this scorer is done for it.
                clean = normalize_or_keep if self.scorer == "vqa_normalized" else str
                datasets[split].write_votes(self.cache_dir, clean)
        return datasets

    def _reading(self, mode: str) -> tuple[ImageSource, Any, Any]:
        return self.images, self.vis_processors[mode], self.text_processors[mode]


def register_builder(builder: type[ContinualBuilder]) -> None:
    registry.register_builder(builder.NAME)(type(builder.__name__, (builder, LavisBuilder), {}))
    dataset_zoo.dataset_zoo[builder.NAME] = ["default"]  # LAVIS fills it once, when it is imported
