"""The models that LAVIS's registry knows: each is a backbone joined to a method."""

from typing import ClassVar

from lavis.common.registry import registry

from lavis_cl.backbones.blip2_t5 import Blip2T5Backbone
from lavis_cl.backbones.blip_vqa import BlipVQABackbone
from lavis_cl.models.continual import ContinualModel, shipped_configs


@registry.register_model("blip2_t5_cl")
class Blip2T5CL(ContinualModel):
    BACKBONE = Blip2T5Backbone
    PRETRAINED_MODEL_CONFIG_DICT: ClassVar = shipped_configs("blip2_t5", "pretrain_flant5xl", "random_flant5xl", "tiny")


@registry.register_model("blip_vqa_cl")
class BlipVQACL(ContinualModel):
    BACKBONE = BlipVQABackbone
    PRETRAINED_MODEL_CONFIG_DICT: ClassVar = shipped_configs("blip_vqa", "base", "vqav2")
