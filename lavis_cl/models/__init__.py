"""The models that LAVIS's registry knows: each is a backbone joined to a method. Importing this registers them."""

from lavis_cl.backbones.blip2_opt import Blip2OPTBackbone
from lavis_cl.backbones.blip2_t5 import Blip2T5Backbone
from lavis_cl.backbones.blip_vqa import BlipVQABackbone
from lavis_cl.models.registry import register_backbone, register_shipped

__all__ = ["register_backbone"]

register_shipped("blip2_t5", Blip2T5Backbone)
register_shipped("blip2_opt", Blip2OPTBackbone)
register_shipped("blip_vqa", BlipVQABackbone)
