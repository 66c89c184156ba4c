"""The errors that mixpass raises on purpose."""


class MixpassError(Exception):
    """Base of every mixpass error."""


class UnsupportedModelError(MixpassError):
    """The model holds something that mixpass cannot prove it can rewrite. The message names the layer and why."""


class ConfigError(MixpassError, ValueError):
    """An option of `compile` is invalid, or cannot be met on this machine."""


class RequestError(MixpassError, ValueError):
    """A prompt or a generation setting is invalid, or the request can never fit the cache."""
