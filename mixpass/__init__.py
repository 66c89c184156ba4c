"""Paged fp8 attention and mixed prefill/decode steps for transformers models with DeepSeek-style attention."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from mixpass import aliases
from mixpass.errors import ConfigError, MixpassError, RequestError, UnsupportedModelError

if TYPE_CHECKING:
    from mixpass.api import compile, explain, load

__all__ = ["ConfigError", "MixpassError", "RequestError", "UnsupportedModelError", "compile", "explain", "load"]

sys.meta_path.insert(0, aliases.AliasImporter())


def __getattr__(name: str) -> Any:
    """torch and transformers take seconds to import, which `mixpass --help` and the scheduler can do without."""
    if name in aliases.MODULES:
        return importlib.import_module(f"mixpass.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'mixpass' has no attribute {name!r}")
    return getattr(importlib.import_module("mixpass.api"), name)
