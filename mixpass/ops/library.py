"""Registers Python functions as operators of `torch.ops.mixpass`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mixpass.torch_private import pytree

_library = torch.library.Library("mixpass", "FRAGMENT")
FAKES: dict[Any, Callable[..., Any]] = {}  # for the compiler, which has no example of a cache or a plan


def define(fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Like `torch.library.custom_op`, without the Python autograd layer that would triple the cost of each call."""

    def on_meta(*args: Any, **kwargs: Any) -> Any:
        """One meta tensor sends a call here, where its result on a real device would be uninitialised."""
        if len({each.is_meta for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)}) > 1:
            raise RuntimeError("some of the op's tensors are on the meta device, and hold no values")
        return fake(*args, **kwargs)

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mixpass::{name}", on_meta, lib=_library)
        overload = getattr(torch.ops.mixpass, name).default
        FAKES[overload] = fake
        return overload

    return register


def rows_dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
