"""The functions that accelerate's hooks and transformers' parallel plans put around a module's forward."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import isroutine
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn


def _from_a_plan(item: Any) -> bool:
    return str(getattr(item, "__module__", "")).startswith("transformers.distributed")


def code_of(function: Any) -> Any:
    """A key that is equal for functions with the same code. A parallel plan makes a new closure for each module."""
    if not (isinstance(function, FunctionType) and _from_a_plan(function)):
        return function
    held = (cell.cell_contents for cell in function.__closure__ or ())
    return function.__code__, [
        code_of(getattr(each, "__func__", each)) if isroutine(each) else type(each) for each in held
    ]


def _around(item: Any, module: nn.Module, forward: Any) -> Any:
    """A copy of a plan's wrapper, or of what it holds, that calls `forward` in place of the module's own."""
    if isinstance(item, MethodType) and item.__self__ is module:
        return forward
    if not _from_a_plan(item) or isinstance(item, type):
        return item
    if isinstance(item, FunctionType):
        cells = tuple(CellType(_around(cell.cell_contents, module, forward)) for cell in item.__closure__ or ())
        return FunctionType(item.__code__, item.__globals__, item.__name__, item.__defaults__, cells)
    twin = copy.copy(item)
    vars(twin).update({name: _around(held, module, forward) for name, held in vars(item).items()})
    return twin


@contextmanager
def beneath_wrappers(model: nn.Module) -> Iterator[None]:
    """A forward that is assigned in this block goes inside the module's wrapper, which loads weights or reduces."""
    wrappers = {module: vars(module)["forward"] for module in model.modules() if "forward" in vars(module)}
    yield
    for module, wrapper in wrappers.items():
        if (given := vars(module)["forward"]) is wrapper:
            continue
        if "_hf_hook" in vars(module):
            vars(module).update(forward=wrapper, _old_forward=given)
        elif _from_a_plan(wrapper):
            vars(module).update(forward=_around(wrapper, module, given))
