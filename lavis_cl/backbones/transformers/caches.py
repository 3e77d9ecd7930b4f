"""Hands a decoding cache to a model of any release of transformers 5."""

import inspect
from typing import Any


def cache_arguments(model: Any, cache: Any) -> dict[str, Any]:
    """The argument has had two names, and a model ignores a name that it does not know."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}
