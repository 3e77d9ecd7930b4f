"""Hugging Face's BLIP-2 checkpoints, in LAVIS's names and sizes."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from lavis_cl.backbones.hub import HubCheckpoint, renamed, vision_renamed
from lavis_cl.errors import UserError
from lavis_cl.files import read_json

# What a config.json may leave out.
_VISION_DEFAULTS = {
    "hidden_size": 1408,
    "intermediate_size": 6144,
    "num_hidden_layers": 39,
    "num_attention_heads": 16,
    "patch_size": 14,
    "layer_norm_eps": 1e-6,
}
_QFORMER_KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("hidden_act", "layer_norm_eps", "cross_attention_frequency"),
)


def _names(language: str) -> tuple[tuple[str, str], ...]:
    """Hugging Face's name -> LAVIS's, apart from the ViT's."""
    return (
        ("vision_model.post_layernorm", "ln_vision"),
        ("qformer.layernorm", "Qformer.bert.embeddings.LayerNorm"),
        ("qformer.", "Qformer.bert."),
        ("attention.attention.", "attention.self."),
        ("language_projection.", f"{language}_proj."),
        ("language_model.", f"{language}_model."),
    )


def hub_name(name: str, language: str) -> str:
    """Of a layer that takes adapters."""
    return renamed(name, ((ours, theirs) for theirs, ours in _names(language)))


class HubBlip2(Mapping[str, Tensor]):
    """`language` is `t5` or `opt`."""

    def __init__(self, source: str, language: str) -> None:
        self.checkpoint = HubCheckpoint(source)
        config = read_json(self.checkpoint.folder / "config.json")
        self.language_config: dict[str, Any] = config.get("text_config") or {}
        found = config.get("model_type"), self.language_config.get("model_type", "opt")
        if found != ("blip-2", language):
            kind = f"BLIP-2 with {found[1]}" if found[0] == "blip-2" else f"a '{found[0]}' model"
            raise UserError(f"{source} is {kind}, and this model.arch needs BLIP-2 with {language}")
        vision = _VISION_DEFAULTS | config.get("vision_config", {})
        self.vit_epsilon: float = vision["layer_norm_eps"]
        self.vit_config = {
            "patch_size": vision["patch_size"],
            "embed_dim": vision["hidden_size"],
            "depth": vision["num_hidden_layers"],
            "num_heads": vision["num_attention_heads"],
            "mlp_ratio": (vision["intermediate_size"] + 0.5) / vision["hidden_size"],  # LAVIS rounds the product down
        }
        qformer = config.get("qformer_config", {})
        self.qformer_config = {
            key.replace("frequency", "freq"): qformer[key] for key in _QFORMER_KEYS if key in qformer
        }
        self.queries: int = config.get("num_query_tokens", 32)

        self._stored = {vision_renamed(renamed(name, _names(language))): name for name in self.checkpoint}
        # LAVIS's ViT holds two thirds of this bias, apart. The keys' third cancels in the softmax.
        for name in [name for name in self._stored if name.endswith("attn.qkv.bias")]:
            self._stored |= {name.replace("qkv.", f"{part}_"): self._stored[name] for part in "qv"}

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.checkpoint[self._stored[name]]
        return tensor.chunk(3)["qkv".index(name[-6])] if name.endswith((".q_bias", ".v_bias")) else tensor
