"""The backbones made from the classes of a current transformers."""

from lavis_cl.backbones.base import Backbone
from lavis_cl.backbones.transformers.blip2_opt import Blip2OPTBackbone
from lavis_cl.backbones.transformers.blip2_t5 import Blip2T5Backbone
from lavis_cl.backbones.transformers.vlm.backbone import VlmBackbone
from lavis_cl.backbones.vl_t5 import VLT5Backbone

BACKBONES: dict[str, type[Backbone]] = {
    "blip2_t5": Blip2T5Backbone,
    "blip2_opt": Blip2OPTBackbone,
    "hf_vlm": VlmBackbone,
    "vl_t5": VLT5Backbone,
}
