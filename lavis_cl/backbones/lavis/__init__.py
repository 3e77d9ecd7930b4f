"""The backbones made from LAVIS's classes."""

from lavis_cl.backbones.base import Backbone
from lavis_cl.backbones.lavis.blip2_opt import Blip2OPTBackbone
from lavis_cl.backbones.lavis.blip2_t5 import Blip2T5Backbone
from lavis_cl.backbones.lavis.blip_vqa import BlipVQABackbone
from lavis_cl.backbones.vl_t5 import VLT5Backbone

BACKBONES: dict[str, type[Backbone]] = {
    "blip2_t5": Blip2T5Backbone,
    "blip2_opt": Blip2OPTBackbone,
    "blip_vqa": BlipVQABackbone,
    "vl_t5": VLT5Backbone,
}
