"""Paged fp8 attention and mixed prefill/decode steps for transformers models with DeepSeek-style attention."""

import importlib
from typing import TYPE_CHECKING, Any

from mixpass.errors import ConfigError, MixpassError, RequestError, UnsupportedModelError

if TYPE_CHECKING:
    from mixpass.api import compile, explain, load

__all__ = ["ConfigError", "MixpassError", "RequestError", "UnsupportedModelError", "compile", "explain", "load"]


def __getattr__(name: str) -> Any:
    """torch and transformers take seconds to import, which `mixpass --help` and the scheduler can do without."""
    if name not in __all__:
        raise AttributeError(f"module 'mixpass' has no attribute {name!r}")
    return getattr(importlib.import_module("mixpass.api"), name)
