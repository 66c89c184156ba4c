"""Registers Python functions as operators of `torch.ops.mixpass`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("mixpass", "FRAGMENT")
FAKES: dict[Any, Callable[..., Any]] = {}  # for the compiler, which has no example of a cache or a plan


def define(fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Like `torch.library.custom_op`, without the Python autograd layer that would triple the cost of each call."""

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mixpass::{name}", fake, lib=_library)
        overload = getattr(torch.ops.mixpass, name).default
        FAKES[overload] = fake
        return overload

    return register


def rows_dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
