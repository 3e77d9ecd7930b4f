"""A frozen backbone joined to a continual method, as a LAVIS model."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from lavis.models.base_model import BaseModel
from omegaconf import DictConfig, OmegaConf
from safetensors.torch import save
from torch import Tensor

from lavis_cl.backbones.base import Backbone, BackboneSettings
from lavis_cl.backbones.weights import check_exists
from lavis_cl.errors import UserError, unknown
from lavis_cl.methods.base import Answer, Batch, Method
from lavis_cl.methods.registry import import_method_file, parse_method
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.settings import parse_settings

DEFAULT_METHOD = "dual_moe"
_CPU = torch.device("cpu")
_OWN_KEYS = ("arch", "model_type", "method", "method_file", "checkpoint")  # the other keys are the backbone's


def shipped_configs(family: str, *model_types: str) -> dict[str, str]:
    folder = Path(__file__).parents[1] / "configs/models"
    return {model_type: str(folder / f"{family}_{model_type}.yaml") for model_type in model_types}


@dataclass
class ModelSettings:
    arch: str
    model_type: str
    backbone: BackboneSettings
    method_name: str
    method_class: type[Method]
    method: Any

    def as_section(self) -> dict[str, Any]:
        """The `model` section with every default, and without `method_file`: no stored file may name code to run."""
        method = {"name": self.method_name, **asdict(self.method)}
        return {"arch": self.arch, "model_type": self.model_type, **asdict(self.backbone), "method": method}


class ContinualModel(BaseModel):
    BACKBONE: ClassVar[type[Backbone]]
    PRETRAINED_MODEL_CONFIG_DICT: ClassVar[dict[str, str]]

    def __init__(
        self, settings: ModelSettings, device: torch.device = _CPU, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.settings = settings
        self.dtype = dtype
        try:
            self.backbone = self.BACKBONE(settings.backbone)
        except OSError as error:
            sources = ", ".join(f"model.{k}={v}" for k, v in self.BACKBONE.weight_sources(settings.backbone).items())
            raise UserError(f"cannot load {sources}: {' '.join(str(error).split())}") from None
        self.backbone.freeze(device, dtype)
        self.method = settings.method_class(self.backbone, settings.method).to(device)
        self.eval()

    @classmethod
    def default_config_path(cls, model_type: str) -> str:
        if str(model_type) not in cls.PRETRAINED_MODEL_CONFIG_DICT:
            raise unknown("model type", model_type, cls.PRETRAINED_MODEL_CONFIG_DICT)
        return cls.PRETRAINED_MODEL_CONFIG_DICT[model_type]

    @classmethod
    def parse_config(cls, cfg: DictConfig) -> ModelSettings:
        """Checks the `model` section and its local files, and loads nothing."""
        section: Any = OmegaConf.to_container(cfg, resolve=True)
        method = section.get("method", {})
        if not isinstance(method, dict):
            raise UserError(f"model.method is a section; write model.method.name={method}")
        method = {"name": DEFAULT_METHOD} | method
        backbone = parse_settings(cls.BACKBONE.Settings, section, "model", other_keys=_OWN_KEYS)
        for key, source in cls.BACKBONE.weight_sources(backbone).items():
            check_exists(key, source)
        if file := section.get("method_file"):
            import_method_file(Path(str(file)))
        return ModelSettings(cfg.arch, cfg.model_type, backbone, method["name"], *parse_method(method))

    @classmethod
    def from_config(cls, cfg: DictConfig) -> "ContinualModel":
        model = cls(cls.parse_config(cfg))
        if cfg.get("checkpoint"):
            model.load_checkpoint(cfg.checkpoint)
        return model

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    def autocast(self) -> torch.autocast:
        """Without the cache of cast weights, in which an adapter first used under `no_grad` can lose its gradient."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def add_task(self, name: str) -> None:
        self.method.add_task(name)
        self.method.to(self.device).train(self.training)

    def forward(self, batch: Batch, update: int = 0) -> dict[str, Any]:
        """The loss for one of the method's `updates`."""
        with self.autocast():
            loss = self.method.updates()[update](batch)
        return {"loss": loss.total, "terms": {name: t.detach() for name, t in loss.terms.items()}, "notes": loss.notes}

    @torch.no_grad()
    def encode_images(self, pixels: Tensor) -> Tensor:
        with self.autocast():
            return self.backbone.encode_images(pixels.to(self.device)).to(self.dtype)

    @torch.no_grad()
    def answer(self, features: Tensor, questions: Sequence[str], expert: int | None = None) -> list[Answer]:
        """The method's answers, or one expert's. Before the first task, they are the bare backbone's."""
        with self.autocast():
            if expert is not None:
                return [Answer(text, expert) for text in self.method.answer_as(expert, features, questions)]
            if self.method.tasks:
                return self.method.answer(features, questions)
            return [Answer(text) for text in self.method.answer_with(None, features, questions)]

    def learned_tensors(self) -> dict[str, Tensor]:
        """Every adapter, old or new, and the method's own tensors. They share memory with the model."""
        adapters = self.backbone.adapters
        tensors = {
            f"adapters/{n}/{key}": p.detach() for n in adapters.names for key, p in adapters.parameters(n).items()
        }
        return tensors | {f"method/{key}": tensor for key, tensor in self.method.state_dict().items()}

    def learned_sha256(self) -> str:
        """Of all that a checkpoint would hold."""
        digest = hashlib.sha256()
        for key, value in sorted((self.learned_tensors() | self.method.export_state()).items()):
            if isinstance(value, Tensor):
                digest.update(save({key: value.to("cpu", copy=True).contiguous()}))
            else:
                digest.update(json.dumps([key, value]).encode())
        return digest.hexdigest()

    def kept_bytes(self) -> dict[str, int]:
        """What the method keeps of old data, and beside it the size of all learned `weights`."""
        adapters = self.backbone.adapters
        weights = [*self.method.parameters(), *(p for n in adapters.names for p in adapters.parameters(n).values())]
        return asdict(self.method.kept()) | {"weights": sum(weight.nbytes for weight in weights)}

    def save_checkpoint(self, folder: Path, run: dict[str, Any]) -> None:
        """`run` says how and on what the model was trained."""
        about = {
            "tasks": self.method.tasks,
            "model": self.settings.as_section(),
            "backbone_fingerprint": self.backbone.fingerprint,
            "run": run,
        }
        Checkpoint.write(folder, about, self.learned_tensors(), self.method.export_state())

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoint.check_settings(self.settings.as_section())
        if checkpoint.about["backbone_fingerprint"] != self.backbone.fingerprint:
            raise UserError(f"{checkpoint.folder} was trained on other backbone weights than the ones now loaded")

    def load_checkpoint(self, url_or_filename: str | Path) -> None:
        """Restores a checkpoint folder, or a run's latest one, into a model that has learned no task."""
        checkpoint = Checkpoint.find(Path(url_or_filename).expanduser())
        self.check_checkpoint(checkpoint)
        if self.method.tasks:
            raise RuntimeError("load a checkpoint into a new model: this one has learned tasks already")
        for task in checkpoint.tasks:
            self.add_task(task)
        self.method.restore_state(checkpoint.restore(self.learned_tensors()))
