"""From a project file and options to typed settings. `__all__` has the roles that a setting can declare."""

from lavis_cl.config.roles import ADAPTERS, BINDING, FREE, RECORDED, SCORING, TRAINING

__all__ = ["ADAPTERS", "BINDING", "FREE", "RECORDED", "SCORING", "TRAINING"]
