"""Registers Python functions as operators of `torch.ops.mixpass`."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("mixpass", "FRAGMENT")
FAKES: dict[Any, Callable[..., Any]] = {}  # for the compiler, which has no example of a cache or a plan
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def define(fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Like `torch.library.custom_op`, without the Python autograd layer that would triple the cost of each call."""

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mixpass::{name}", fake, lib=_library)
        overload = getattr(torch.ops.mixpass, name).default
        FAKES[overload], IMPLEMENTATIONS[overload] = fake, function
        return overload

    return register


def flattened(function: Callable[..., Any]) -> Callable[..., Any]:
    """An op's schema has no structs, so this takes the fields of each NamedTuple argument one by one."""
    signature, flat, groups = inspect.signature(function), list[inspect.Parameter](), []
    for parameter in signature.parameters.values():
        group = parameter.annotation if hasattr(parameter.annotation, "_fields") else None
        fields = list(inspect.signature(group).parameters.values()) if group else [parameter]
        groups.append((group._make if group else operator.itemgetter(0), slice(len(flat), len(flat) + len(fields))))
        flat += fields

    @functools.wraps(function)
    def regrouped(*arguments: Any) -> Any:
        return function(*[make(arguments[own]) for make, own in groups])

    vars(regrouped)["__signature__"] = signature.replace(parameters=flat)
    return regrouped


def rows_dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
