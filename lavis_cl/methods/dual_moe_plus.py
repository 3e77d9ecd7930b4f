"""`dual_moe` with what won on validation data among our additions to it: the ridge router. See docs/results.md."""

from dataclasses import dataclass

from lavis_cl.methods.dual_moe import DualMoE, DualMoESettings
from lavis_cl.methods.registry import register_method
from lavis_cl.settings import require


@dataclass
class DualMoEPlusSettings(DualMoESettings):
    router: str = "ridge"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.router == "ridge", "router must be ridge in dual_moe_plus; with the LSTM, the method is dual_moe")


@register_method("dual_moe_plus")
class DualMoEPlus(DualMoE):
    Settings = DualMoEPlusSettings
    experts_are_final = True
