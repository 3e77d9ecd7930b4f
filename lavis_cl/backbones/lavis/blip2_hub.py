"""Hugging Face's BLIP-2 checkpoints, in LAVIS's names and sizes."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from lavis_cl.backbones.blip2.names import QFORMER_SIZES, lavis_name
from lavis_cl.backbones.blip2.stored import read_config
from lavis_cl.backbones.hub import HubCheckpoint

# What a config.json may leave out.
_VISION_DEFAULTS = {
    "hidden_size": 1408,
    "intermediate_size": 6144,
    "num_hidden_layers": 39,
    "num_attention_heads": 16,
    "patch_size": 14,
    "layer_norm_eps": 1e-6,
}


class HubBlip2(Mapping[str, Tensor]):
    """`language` is `t5` or `opt`."""

    def __init__(self, source: str, language: str) -> None:
        self.checkpoint = HubCheckpoint(source)
        config = read_config(self.checkpoint, source, language)
        self.language_config: dict[str, Any] = config["text_config"]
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
        self.qformer_config = {ours: qformer[theirs] for ours, theirs in QFORMER_SIZES.items() if theirs in qformer}
        self.queries: int = config.get("num_query_tokens", 32)

        self._stored = {lavis_name(name, language): name for name in self.checkpoint}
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
