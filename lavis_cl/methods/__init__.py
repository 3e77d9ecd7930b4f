"""One file per continual-learning method. Importing this registers them."""

from lavis_cl.methods import dual_moe, vanilla
from lavis_cl.methods.base import Answer, Batch, Method, TaskData, register_method

__all__ = ["Answer", "Batch", "Method", "TaskData", "dual_moe", "register_method", "vanilla"]
