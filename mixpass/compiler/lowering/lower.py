"""Compiles the subgraphs with Inductor, once for all lengths."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from mixpass import torch_private
from mixpass.compiler.lowering.native_calls import call_natively
from mixpass.compiler.lowering.partition import Operand, Subgraph
from mixpass.errors import ConfigError
from mixpass.kernels.cpu.recording import Recording

INDUCTOR_OPTIONS = {"cpp.dynamic_threads": True, "cpu_backend": "cpp", "cpp_wrapper": False}


def _example(operand: Operand, length: Any) -> Tensor:
    extents = [extent * length if dim == operand.token_dim else extent for dim, extent in enumerate(operand.shape)]
    if operand.stride is None:
        return torch.empty(extents, dtype=operand.dtype, device=operand.device)
    return torch.empty_strided(extents, operand.stride, dtype=operand.dtype, device=operand.device)


def _contiguous(results: Sequence[Tensor]) -> list[Tensor]:
    """Inductor drops an op such as `* 1` even if its operand has other strides, and then returns that operand."""
    return [each.contiguous() for each in results]


@dataclass(frozen=True)
class CpuSubgraph:
    """Inductor's own code, without AOTAutograd's wrappers.

    Those handle gradients, writes to inputs and sizes that are passed as numbers. A subgraph has none of these.
    """

    call: Any

    def __call__(self, *operands: Tensor) -> Any:
        return _contiguous(self.call(list(operands)))


def recorded(subgraph: Callable[..., Any], recording: Recording) -> Callable[..., Any]:
    """A copy whose kernels and buffers are the recording's. Inductor's code gets both past the dispatcher."""
    if not isinstance(subgraph, CpuSubgraph):
        return subgraph
    code = getattr(subgraph.call, "__func__", subgraph.call)
    names = {
        name: functools.partial(recording.launch, item) if name.startswith("cpp_") else item
        for name, item in code.__globals__.items()
    }
    copied = FunctionType(code.__code__, names | {"empty_strided_cpu": recording.allocate})
    return CpuSubgraph(copied if code is subgraph.call else MethodType(copied, subgraph.call.__self__))


def _inductor(module: GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
    if any(not example.is_cpu for example in examples):
        compiled = torch_private.compile(module, examples, INDUCTOR_OPTIONS)
        return lambda *operands: _contiguous(compiled(*operands))
    inner: list[Any] = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        inner.append(torch_private.compile_fx_inner(*args, **kwargs))
        return inner[0]

    with torch_private.config.patch(enable_autograd_cache=False):  # A hit there would skip `keep`.
        torch_private.compile_fx(module, examples, keep, INDUCTOR_OPTIONS)
    # Inductor compiles nothing for a subgraph that only returns its inputs.
    return CpuSubgraph(inner[0].current_callable) if inner and hasattr(inner[0], "current_callable") else module.forward


@functools.cache
def compile_subgraph(subgraph: Subgraph, most_tokens: int) -> Callable[..., Any]:
    """The result checks no guard.

    Inductor assumes bounds on the length to pick index types and summation orders, and takes them from the example.
    The example is therefore the longest step there can be, which makes every upper bound hold for all steps.
    """
    mode = torch_private.FakeTensorMode(shape_env=ShapeEnv())
    dynamic: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
    length = mode.from_tensor(torch.empty(most_tokens, device="meta"), symbolic_context=dynamic).shape[0]
    with mode:
        examples = [_example(operand, length) for operand in subgraph.operands]
    try:
        with torch.no_grad():
            compiled = _inductor(call_natively(copy.deepcopy(subgraph.module)), examples)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f'Inductor failed ({cause}); compiler="eager" runs the rewritten graph without it') from error
    if length.node.expr.is_number:
        raise ConfigError('Inductor specialised on the number of tokens; compiler="eager" runs the graph without it')
    return compiled


def lower(subgraphs: list[Subgraph], compiler: str, most_tokens: int) -> list[Callable[..., Any]]:
    """Leaves the few ops outside the layers uncompiled: compiling them would take seconds and save microseconds."""
    has_layers = any(subgraph.in_layer for subgraph in subgraphs)
    return [
        compile_subgraph(subgraph, most_tokens)
        if compiler == "inductor" and (subgraph.in_layer or not has_layers)
        else subgraph.module.forward
        for subgraph in subgraphs
    ]
