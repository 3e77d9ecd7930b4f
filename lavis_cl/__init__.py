"""Continual visual question answering, as a plugin for LAVIS.

Importing this is quick, and loads neither PyTorch nor LAVIS. Our models, task, runner and builders are registered with
LAVIS as soon as both packages are imported, in either order.
"""

import importlib
import sys
import warnings
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from lavis_cl.errors import UserError
from lavis_cl.version import VERSION

if TYPE_CHECKING:
    from lavis_cl.models.trained import Reply, TrainedModel

__version__ = VERSION
__all__ = ["Reply", "TrainedModel", "UserError", "__version__"]

_LAVIS_BACKBONES = "lavis_cl.backbones.lavis"


def __getattr__(name: str) -> Any:
    if name in ("Reply", "TrainedModel"):
        return getattr(importlib.import_module("lavis_cl.models.trained"), name)
    if name in ("backbones", "datasets", "methods", "models", "runners"):
        return importlib.import_module(f"lavis_cl.{name}")
    raise AttributeError(f"module 'lavis_cl' has no attribute '{name}'")


def _register(imported: Any) -> None:
    """Where it is our backbones that import LAVIS, this waits until they are complete, since the plugin needs them."""
    if imported.__name__ == _LAVIS_BACKBONES or _LAVIS_BACKBONES not in sys.modules:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module("lavis_cl.plugin")


register_post_import_hook(_register, "lavis")
register_post_import_hook(_register, _LAVIS_BACKBONES)
