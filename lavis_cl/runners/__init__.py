"""The loop over tasks, and all that touches devices, ranks and a run's folder. Importing this registers the runner."""

from lavis_cl.runners import continual

__all__ = ["continual"]
