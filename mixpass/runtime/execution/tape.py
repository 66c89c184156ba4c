"""Records what a step computes on a CPU, as a flat list of calls on tensors that stay where they are.

A step's Python runs between reads of far more weights than the caches hold, so it runs several times slower than it
would in a loop. A replay skips the views, the allocations, the dispatch and all the code that chose them.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from mixpass import torch_private
from mixpass.compiler.lowering.lower import CpuSubgraph
from mixpass.compiler.trace.identical_layers import tensors_in
from mixpass.errors import MixpassError
from mixpass.kernels.cpu import backend as cpu
from mixpass.ops.library import IMPLEMENTATIONS
from mixpass.patterns.graph import aten

ALLOCATIONS = (aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided)


def _memory(tree: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(tree) if tensor.numel()}


def _into(results: list[Tensor], compute: Callable[[], Any]) -> None:
    fresh = compute()
    for result, value in zip(results, (fresh,) if isinstance(fresh, Tensor) else fresh, strict=True):
        result.copy_(value)


class Tape(torch_private.TorchDispatchMode):
    """The code that runs under it may depend on shapes, but not on a tensor's values."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], Any]] = []
        self._held: list[Any] = []  # The C++ kernels keep only addresses.
        self._launches: Tensor | None = None  # Neighbouring C++ kernels are replayed in one call.

    def replay(self) -> None:
        for call in self._calls:
            call()

    def _add(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._calls.append(functools.partial(call, *args, **kwargs))
        self._launches = None

    @contextmanager
    def _keeping_launches(self) -> Iterator[None]:
        kernels = cpu.load()
        if self._launches is None:
            self._add(kernels.replay._op, launches := kernels.new_launches())  # type: ignore[attr-defined]
            self._launches = launches
        kernels.keep_launches(self._launches, True)
        try:
            yield
        finally:
            kernels.keep_launches(self._launches, False)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in IMPLEMENTATIONS:
            with self:
                return IMPLEMENTATIONS[op](*args, **kwargs)
        if op in cpu.load():
            with self._keeping_launches():
                self._held.append((args, result := op(*args, **kwargs)))
            return result
        result = op(*args, **kwargs)
        if not tensors_in(result):
            raise MixpassError(f"a step that calls {op} cannot be replayed: pass cpu_graphs=False")
        if op._schema.is_mutable:
            self._add(op._op, *args, **kwargs)
        elif op.overloadpacket not in ALLOCATIONS and _memory(result).isdisjoint(_memory(args)):
            self._add(_into, tensors_in(result), functools.partial(op._op, *args, **kwargs))
        return result

    def following(self, subgraph: Callable[..., Any]) -> Callable[..., Any]:
        """The subgraph, with the kernels that Inductor calls past the dispatcher on the tape too."""

        def launch(kernel: Callable[..., None], *args: Any) -> None:
            kernel(*args)
            self._add(kernel, *args)

        return subgraph.launching_through(launch) if isinstance(subgraph, CpuSubgraph) else subgraph

    def repeating(self, call: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        """For Python that must run in every step, such as a recurrent layer's."""

        def run(*args: Any) -> list[Tensor]:
            with torch_private.disable_current_modes():
                results = [each.clone() for each in call(*args)]
            self._add(_into, results, functools.partial(call, *args))
            return results

        return run
