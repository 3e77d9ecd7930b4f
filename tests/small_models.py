"""Small random models of whichever stack is running. Each comes as the stock model of that stack's library, and the
`model` section that loads the same weights into ours."""

from importlib import import_module
from pathlib import Path

import torch
from omegaconf import OmegaConf

from lavis_cl.backbones.weights import locate
from lavis_cl.models.registry import model_class
from lavis_cl.stack import HAS_LAVIS

TINY_T5 = Path(locate("lavis_cl:assets/tiny/t5"))


def build(section, dtype=torch.float32, **changes):
    """Our model, from a `model` section."""
    chosen = model_class(section["arch"])
    defaults = OmegaConf.load(chosen.default_config_path(section["model_type"])).model
    return chosen(chosen.parse_config(OmegaConf.merge(defaults, section, changes)), dtype=dtype)


def randomize(module):
    """Weights large enough that the output depends on every input."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.25 * torch.randn(parameter.shape)


def _models():
    return import_module("tests.lavis_models" if HAS_LAVIS else "tests.transformers_models")


def small_blip2(folder):
    """BLIP-2 with T5, for images of 32 pixels."""
    return _models().small_blip2(folder)


def small_opt(folder):
    """BLIP-2 with OPT, for images of 32 pixels."""
    return _models().small_opt(folder)
