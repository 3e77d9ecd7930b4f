"""A backbone joined to a method, as it is trained, scored and asked."""

from lavis_cl.models.registry import register_backbone

__all__ = ["register_backbone"]
