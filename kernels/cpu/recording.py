"""A step as a list of native calls. `recording.cpp` makes the list; this adds Inductor's kernels and host calls."""

import ctypes
import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import torch
from torch import Tensor

from mixpass.kernels.cpu.build import load

T = TypeVar("T")

_library = torch.library.Library("mixpass_cpu", "FRAGMENT")
_library.define("call_back() -> ()")
_waiting = threading.local()
_library.impl("call_back", lambda: vars(_waiting).pop("work")(), "CompositeExplicitAutograd")


class NotReplayable(RuntimeError):
    """The step called an op whose result is not a tensor. The message is the op's name."""


_current: ContextVar["Recording | None"] = ContextVar("recording", default=None)


def in_every_step(call: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """For an op whose Python depends on its tensors' values: a recording calls it again in each replay."""
    if (recording := _current.get()) is None:
        return call(*arguments)
    return recording.host_call(lambda *given: [call(*given)], *arguments)[0]


def _inside(op: Callable[[], Any], work: Callable[[], T], recording: "Recording | None" = None) -> tuple[Any, T]:
    """The results of an op that calls back, and of the work that it then runs, which `recording` records."""
    results, context = [], copy_context()
    context.run(_current.set, recording)
    _waiting.work = lambda: results.append(context.run(work))
    return op(), results.pop()


@functools.cache
def _address(kernel: Any) -> int:
    """Each of Inductor's kernels is a Python extension around a C function of the same name."""
    function = ctypes.CDLL(kernel.__self__.__file__)[kernel.__name__]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Recording:
    """The recorded code may depend on shapes, but not on a tensor's values. Its inputs must stay where they are."""

    def __init__(self) -> None:
        self._ops = load()
        self._host_calls: list[tuple[Callable[[], list[Tensor]], list[Tensor]]] = []

    def record(self, step: Callable[[], T]) -> T:
        """Runs the step. Each replay writes to the tensors that it returns."""
        (self._calls, self.nbytes, problem), results = _inside(self._ops.record, step, self)
        if problem:
            raise NotReplayable(problem)
        self.nbytes += sum(each.nbytes for _, outputs in self._host_calls for each in outputs)
        return results

    def replay(self) -> None:
        self._ops.replay(self._calls, 0)
        for piece, (call, outputs) in enumerate(self._host_calls, 1):
            for output, fresh in zip(outputs, call(), strict=True):
                output.copy_(fresh)
            self._ops.replay(self._calls, piece)

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._ops.allocate(shape, strides, dtype)

    def launch(self, kernel: Callable[..., None], *arguments: Tensor | int) -> None:
        """Runs one of Inductor's kernels, which the dispatcher does not see."""
        kernel(*arguments)
        words = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
        self._ops.add_function(_address(kernel), words, [each for each in arguments if isinstance(each, Tensor)])

    def host_call(self, call: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
        """Runs Python that must run in every step, such as a recurrent layer's."""
        bound = functools.partial(call, *arguments)
        _, outputs = _inside(self._ops.cut_recording, lambda: [each.clone() for each in bound()])
        self._host_calls.append((bound, outputs))
        return outputs
