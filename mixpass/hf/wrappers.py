"""Functions around a module's forward: whose code they are, and copies of them that call another module."""

import copy
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from mixpass.hf.transformers_private import HOOK, UNHOOKED_FORWARD

LIBRARIES = {"torch", "transformers", "huggingface_hub", "kernels", "accelerate", "peft", "mixpass"}
LIBRARIES |= sys.stdlib_module_names
PLAIN = (bool, int, float, str, bytes, type(None))
PLAIN_TYPES = frozenset(PLAIN)


def home_of(item: Any) -> str:
    """The Python module that holds the code of a function, class or object. `functools.wraps` cannot disguise it."""
    while isinstance(item, MethodType | functools.partial):
        item = item.func if isinstance(item, functools.partial) else item.__func__
    if isinstance(item, FunctionType):
        return str(item.__globals__.get("__name__"))
    return str((item if isinstance(item, type) else type(item)).__module__)


def package_of(item: Any) -> str:
    return home_of(item).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Every global and attribute that the code can read by name."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant))
    texts = (constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier())
    return tuple(dict.fromkeys([*code.co_names, *texts, *inner]))


@functools.lru_cache(maxsize=4096)
def globals_read_by(code: CodeType) -> tuple[str, ...]:
    """Less those that it also assigns, which are its own notes, such as a count of its calls."""
    steps = list(dis.get_instructions(code))
    inner = [
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in globals_read_by(constant)
    ]
    read, assigned = (
        [step.argval for step in steps if step.opname == kind] for kind in ("LOAD_GLOBAL", "STORE_GLOBAL")
    )
    return tuple(name for name in dict.fromkeys(read + inner) if name not in assigned)


def closed_over(function: FunctionType) -> list[Any]:
    held: list[Any] = [None] * len(function.__closure__ or ())
    for at, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The variable has no value yet.
            held[at] = cell.cell_contents
    return held


def from_a_plan(item: Any) -> bool:
    """Whether it comes from transformers' plans for tensor or expert parallelism."""
    return home_of(item).startswith("transformers.distributed")


def code_of(function: Any) -> Any:
    """A key that is equal for functions with the same code. A parallel plan makes a new closure for each module."""
    if not (isinstance(function, FunctionType) and from_a_plan(function)):
        return function
    return function.__code__, *(
        code_of(getattr(each, "__func__", each)) if inspect.isroutine(each) else type(each)
        for each in closed_over(function)
    )


def without_casts_and_moves(forward: Any) -> Any:
    """Unwraps a forward from accelerate's and torch's wrappers, which only cast and move tensors."""
    return inspect.unwrap(forward, stop=lambda wrapper: package_of(wrapper) not in ("accelerate", "torch"))


class Rebinding:
    """Substitutes objects inside a value without mutating it: whatever holds one of them is copied.

    It looks into containers, functions, and the objects that are called. `replacement` gives None for what stays.
    """

    def __init__(self, replacement: Callable[[Any], Any]) -> None:
        self._replacement = replacement
        self._seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, item: Any, is_self: bool = False) -> Any:
        if type(item) in PLAIN_TYPES:
            return item
        if id(item) not in self._seen:
            self._seen[id(item)] = item, item  # A cycle ends here.
            new = self._replacement(item)
            self._seen[id(item)] = item, self._rebuilt(item, is_self) if new is None else new
        return self._seen[id(item)][1]

    def _changes(self, members: Any) -> dict[Any, Any]:
        return {key: new for key, old in list(members) if (new := self(old)) is not old}

    def _rebuilt(self, item: Any, is_self: bool) -> Any:
        if isinstance(item, nn.Module | Tensor | type | ModuleType):
            return item
        if isinstance(item, FunctionType):
            return self._function(item)
        if isinstance(item, MethodType):
            function, owner = self(item.__func__), self(item.__self__, is_self=True)
            return item if function is item.__func__ and owner is item.__self__ else MethodType(function, owner)
        if isinstance(item, functools.partial):
            parts = item.func, item.args, item.keywords
            if (new := self(parts)) is parts:
                return item
            copied: Any = functools.partial(new[0], *new[1], **new[2])
            vars(copied).update(vars(item))
            return copied
        if type(item) in (list, tuple, set, frozenset):
            changes = self._changes(enumerate(item))
            return type(item)(changes.get(at, old) for at, old in enumerate(item)) if changes else item
        called = (is_self or callable(item) or from_a_plan(item)) and hasattr(item, "__dict__")
        members = item if isinstance(item, dict) else vars(item) if called else {}
        pairs = list(members.items())
        if (new := self(pairs)) is pairs:
            return item
        copied = copy.copy(item) if members is item else object.__new__(type(item))
        (copied if members is item else vars(copied)).clear()
        (copied if members is item else vars(copied)).update(dict(new))
        return copied

    def _function(self, function: FunctionType) -> FunctionType:
        names, defaults = function.__globals__, (function.__defaults__, function.__kwdefaults__)
        read = () if package_of(function) in LIBRARIES else names_in(function.__code__)
        new_names = self._changes((name, names[name]) for name in read if name in names)
        new_cells, new_defaults = self._changes(enumerate(closed_over(function))), self(defaults)
        if not (new_names or new_cells) and new_defaults is defaults:
            return function
        cells = [CellType(new_cells[at]) if at in new_cells else c for at, c in enumerate(function.__closure__ or ())]
        names = names | new_names if new_names else names
        copied = FunctionType(function.__code__, names, function.__name__, None, tuple(cells))
        copied.__defaults__, copied.__kwdefaults__ = new_defaults
        vars(copied).update(vars(function))
        return copied


def _around(wrapper: Any, module: nn.Module, forward: Any) -> Any:
    """A copy of a plan's wrapper that calls `forward` in place of the module's own."""
    rebound = Rebinding(lambda item: forward if isinstance(item, MethodType) and item.__self__ is module else None)
    return rebound(wrapper)


@contextmanager
def beneath_wrappers(model: nn.Module) -> Iterator[None]:
    """A forward that is assigned in this block goes inside the module's wrapper, which loads weights or reduces."""
    wrappers = {module: vars(module)["forward"] for module in model.modules() if "forward" in vars(module)}
    yield
    for module, wrapper in wrappers.items():
        if (given := vars(module)["forward"]) is wrapper:
            continue
        if HOOK in vars(module):
            vars(module).update({"forward": wrapper, UNHOOKED_FORWARD: given})
        elif from_a_plan(wrapper):
            vars(module).update(forward=_around(wrapper, module, given))
