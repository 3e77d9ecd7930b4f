"""The models that LAVIS's registry knows: each is a backbone joined to a method. Importing this registers them."""

from lavis_cl.models.registry import register_backbone, register_shipped
from lavis_cl.stack import HAS_LAVIS

if HAS_LAVIS:
    from lavis_cl.backbones.lavis import BACKBONES
else:
    from lavis_cl.backbones.transformers import BACKBONES

__all__ = ["register_backbone"]

for _family, _backbone in BACKBONES.items():
    register_shipped(_family, _backbone)
