"""`dual_moe` with what won on validation data among our additions to it: the ridge router. See docs/results.md."""

from dataclasses import dataclass

from lavis_cl.methods.dual_moe import DualMoE, DualMoESettings
from lavis_cl.methods.registry import register_method


@dataclass
class DualMoEPlusSettings(DualMoESettings):
    router: str = "ridge"


@register_method("dual_moe_plus")
class DualMoEPlus(DualMoE):
    Settings = DualMoEPlusSettings
    variant_of = "dual_moe"
    experts_are_final = True
