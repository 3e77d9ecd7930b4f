"""LAVIS's task interface. Importing this registers `continual_vqa`."""

from lavis_cl.tasks import continual_vqa

__all__ = ["continual_vqa"]
