"""Continual visual question answering for LAVIS. Importing this registers its models, task, runner and builders."""

import warnings

from lavis_cl.version import VERSION

__version__ = VERSION

# LAVIS's dependencies announce deprecations that its users can do nothing about.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from lavis_cl import datasets, methods, models, runners, tasks
    from lavis_cl.errors import UserError
    from lavis_cl.runners.asking import Reply, TrainedModel

__all__ = ["Reply", "TrainedModel", "UserError", "__version__", "datasets", "methods", "models", "runners", "tasks"]
