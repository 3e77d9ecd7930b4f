"""LAVIS's sizes and files, for transformers' BLIP-2."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import Blip2Config

from lavis_cl.backbones.blip2.names import QFORMER_SIZES
from lavis_cl.backbones.blip2.settings import Blip2Settings
from lavis_cl.backbones.blip2.stored import resized_positions
from lavis_cl.backbones.weights import misfit, read_weights

_VIT_DEFAULTS = {"patch_size": 16, "embed_dim": 768, "depth": 12, "num_heads": 12, "mlp_ratio": 4.0}  # LAVIS's
# The keys that `vit_config` and `qformer_config` may have.
VISION_SIZES: dict[str, Collection[str]] = {"vit_config": _VIT_DEFAULTS, "qformer_config": QFORMER_SIZES}


def blip2_config(settings: Blip2Settings, language_config: Any) -> Any:
    """Both libraries have the same defaults for the Q-Former."""
    vit = _VIT_DEFAULTS | settings.vit_config
    vision = {
        "image_size": settings.image_size,
        "patch_size": vit["patch_size"],
        "hidden_size": vit["embed_dim"],
        "num_hidden_layers": vit["depth"],
        "num_attention_heads": vit["num_heads"],
        "intermediate_size": int(vit["embed_dim"] * vit["mlp_ratio"]),
        "layer_norm_eps": 1e-6,
    }
    qformer = {QFORMER_SIZES[key]: value for key, value in settings.qformer_config.items()}
    return Blip2Config(
        vision_config=vision,
        qformer_config=qformer,
        text_config=language_config,
        num_query_tokens=settings.num_query_token,
    )


def read_vit(source: str, patches: int) -> dict[str, Tensor]:
    """LAVIS's ViT under its names in the whole model, with positions for `patches` and transformers' joint biases."""
    weights = dict(read_weights(source))
    if "pos_embed" in weights:
        weights["pos_embed"] = resized_positions(weights["pos_embed"], patches)
    for attention in [name.removesuffix("qkv.weight") for name in weights if name.endswith("attn.qkv.weight")]:
        shape = weights[f"{attention}qkv.weight"].shape[-1:]
        for name in (names := (f"{attention}q_bias", f"{attention}v_bias")):
            if name not in weights or weights[name].shape != shape:
                raise misfit(source, f"it lacks {name} of shape {tuple(shape)}")
        query, value = (weights[name] for name in names)
        weights[f"{attention}qkv.bias"] = torch.cat([query, torch.zeros_like(query), value])
    return {f"visual_encoder.{name}": tensor for name, tensor in weights.items()}
