"""Finds the line of a model's source that is running, that raised an error, or that defines something."""

import dis
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from traceback import FrameSummary
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

from mixpass.hf.wrappers import LIBRARIES, package_of
from mixpass.torch_private import CALL

PLUMBING = {"torch", "mixpass", "accelerate", "sympy", "numpy", *sys.stdlib_module_names}

Frames = Iterable[tuple[FrameType, int]]  # each with its line number, the innermost first


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_plumbing(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] in PLUMBING


def _model_frames(frames: Frames | None = None) -> Iterator[tuple[FrameType, int]]:
    """The frames of the innermost module call that runs any code of the model's. By default, of the running stack."""
    found = False
    for frame, number in traceback.walk_stack(inspect.currentframe()) if frames is None else frames:
        if not _is_plumbing(frame):
            found = True
            yield frame, number
        elif found and frame.f_code.co_name == CALL:
            return


def is_running_in(python_modules: tuple[str, ...]) -> bool:
    """Whether the model's running line, or what it has called, belongs to one of these."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (is_inside := _module_of(frame).startswith(python_modules)) or not _is_plumbing(frame):
            return is_inside
    return False


def _line(code: CodeType, number: int) -> FrameSummary:
    return FrameSummary(code.co_filename, number, code.co_name, lookup_line=False)


def _is_installed(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] in LIBRARIES or "site-packages" in frame.f_code.co_filename


def running_line(frames: Frames | None = None) -> FrameSummary | None:
    """Where a module calls a library's helper, this is the module's line, which its author can change."""
    candidates = sorted(_model_frames(frames), key=lambda each: _is_installed(each[0]))
    return next((_line(frame.f_code, number) for frame, number in candidates), None)


def raising_line(error: BaseException) -> FrameSummary | None:
    return running_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def function_line(function: Any) -> FrameSummary | None:
    function = inspect.unwrap(function)
    is_own = isinstance(function, FunctionType) and package_of(function) not in PLUMBING
    return _line(function.__code__, function.__code__.co_firstlineno) if is_own else None


def forward_line(module: nn.Module) -> FrameSummary | None:
    return function_line(type(module).forward)


def class_line(kind: type) -> FrameSummary | None:
    try:
        return FrameSummary(inspect.getfile(kind), inspect.getsourcelines(kind)[1], kind.__name__, lookup_line=False)
    except (OSError, TypeError):  # It has no source, as in an interactive session.
        return None


def attribute_line(module: nn.Module, name: str) -> FrameSummary | None:
    """Where a method of the module assigns this attribute, or else reads it."""
    members = [member for base in type(module).__mro__ for key, member in vars(base).items() if key != "__init__"]
    methods = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    uses = [
        (step.opname != "STORE_ATTR", _line(method.__code__, step.positions.lineno))
        for method in methods
        if isinstance(method, FunctionType) and package_of(method) not in PLUMBING
        for step in dis.get_instructions(method)
        if step.argval == name
        and step.opname in ("LOAD_ATTR", "STORE_ATTR")
        and step.positions
        and step.positions.lineno
    ]
    return min(uses, key=lambda use: use[0])[1] if uses else forward_line(module)
