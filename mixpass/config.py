"""The options of `compile`, and the environment variables that set their defaults."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Literal

from mixpass.errors import ConfigError

SPLIT_VARIABLES = ("MIXPASS_OPT_MIXED_SPLIT_DECODE_ATTN", "SGLANG_OPT_MIXED_SPLIT_DECODE_ATTN")
TRUE_WORDS = ("1", "true", "yes", "y", "on")
FALSE_WORDS = ("0", "false", "no", "n", "off")

CHOICES = {
    "kv_cache_dtype": ("fp8", "auto"),
    "backend": ("auto", "triton", "cpu", "reference"),
    "compiler": ("inductor", "eager"),
}
MOST_DETERMINISTIC_TOKENS = 2**16  # in a step
WEIGHTS = ("int8", "int4")  # the values of `load`'s `weights`


def split_by_default() -> bool:
    for variable in SPLIT_VARIABLES:
        word = os.environ.get(variable, "").strip().lower()
        if word in TRUE_WORDS + FALSE_WORDS:
            return word in TRUE_WORDS
        if word:
            known = ", ".join(TRUE_WORDS + FALSE_WORDS)
            raise ConfigError(f"{variable} is {os.environ[variable]!r}; it must be one of {known}")
    return True


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `compile`, validated. `docs/options.md` explains each one."""

    kv_cache_dtype: str = "fp8"
    backend: str = "auto"
    compiler: str = "inductor"
    split_decode_attn: bool = field(default_factory=split_by_default)
    enable_prefill_decode_mixed: bool = True
    batch_max_tokens: int | None = None
    max_running_requests: int = 256
    prefill_interval: int | None = 16
    max_step_seconds: float | None = None
    max_cache_tokens: int | None = None
    page_size: int = 64
    enable_prefix_caching: bool = True
    deterministic: bool = False
    assume_frozen_weights: bool = False
    cuda_graphs: bool | Literal["auto"] = "auto"
    cpu_graphs: bool = True
    # Left out of the repr, which ranks compare: a function's repr holds its address.
    custom_passes: tuple[Callable[..., int], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.custom_passes, list | tuple) or not all(map(callable, self.custom_passes)):
            raise ConfigError(f"custom_passes must be a list of functions, not {self.custom_passes!r}")
        object.__setattr__(self, "custom_passes", tuple(self.custom_passes))
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, not {getattr(self, name)!r}")
        for name in SWITCHES:
            choice, may_be_auto = getattr(self, name), name == "cuda_graphs"
            if not isinstance(choice, bool) and not (may_be_auto and choice == "auto"):
                raise ConfigError(f"""{name} must be True or False{', or "auto"' * may_be_auto}, not {choice!r}""")
        for name in SIZES + OPTIONAL_SIZES:
            size = getattr(self, name)
            if size is None and name in OPTIONAL_SIZES:
                continue
            if not isinstance(size, int) or isinstance(size, bool) or size < 1:
                raise ConfigError(f"{name} must be a whole number of at least 1, not {size!r}")
        if self.deterministic and (self.batch_max_tokens or 0) > MOST_DETERMINISTIC_TOKENS:
            raise ConfigError(f"with deterministic=True, batch_max_tokens is at most {MOST_DETERMINISTIC_TOKENS:,}")
        seconds = self.max_step_seconds
        if seconds is not None and (
            isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0
        ):
            raise ConfigError(f"max_step_seconds must be a number above 0, or None, not {seconds!r}")
        if self.max_cache_tokens is not None and self.max_cache_tokens < self.page_size:
            raise ConfigError(
                f"max_cache_tokens ({self.max_cache_tokens}) is less than one page (page_size is {self.page_size})"
            )


# An option's annotation says how it is checked, and what kind of flag it gets.
SWITCHES = tuple(each.name for each in fields(Options) if each.type in (bool, bool | Literal["auto"]))
SIZES = tuple(each.name for each in fields(Options) if each.type is int)
OPTIONAL_SIZES = tuple(each.name for each in fields(Options) if each.type == int | None)
