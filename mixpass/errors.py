"""The errors and warnings that mixpass raises on purpose."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

ON_THE_WAY = ("mixpass", "torch", "transformers", "accelerate", "peft")  # between a caller's line and ours


class MixpassError(Exception):
    """Base of every mixpass error."""


class UnsupportedModelError(MixpassError):
    """The model holds something that mixpass cannot prove it can rewrite. The message names the layer and why."""


class ConfigError(MixpassError, ValueError):
    """An option of `compile` is invalid, or cannot be met on this machine."""


class RequestError(MixpassError, ValueError):
    """A prompt or a generation setting is invalid, or the request can never fit the cache."""


class TooLarge(ConfigError):
    """A model's weights do not fit the free memory."""

    shortfall: str


@contextmanager
def loading(what: object) -> Iterator[None]:
    try:
        yield
    except TooLarge:
        raise
    except Exception as error:  # A damaged file can fail anywhere in transformers.
        cause = repr(error) if isinstance(error, KeyError | EOFError) else error
        raise ConfigError(f"cannot load {what}: {cause}") from error


def warn_caller(message: str) -> None:
    """The warning names the caller's own line, however many wrappers lie between."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ON_THE_WAY:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
