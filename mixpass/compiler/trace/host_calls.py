"""Modules that run in Python outside the graph: they cannot be traced, or cannot take several requests in one row."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mixpass import torch_private
from mixpass.compiler import markers
from mixpass.compiler.trace.branches import Untraceable
from mixpass.compiler.trace.identical_layers import tensors_in
from mixpass.compiler.trace.scopes import Scopes
from mixpass.compiler.trace.signature import Signature, TensorType, has_rows, size_at
from mixpass.compiler.trace.untraced import Untraced, UntracedCall
from mixpass.hf.recurrent import RecurrentCall, find_recurrent
from mixpass.hf.rope import depends_on_length, private_copy, rope_tables
from mixpass.torch_private import pytree


@dataclass(frozen=True)
class RopeCall:
    """A call of a rope module that depends on length. A token's result must follow from its position and length."""

    dtype: torch.dtype
    options: tuple[tuple[str, Any], ...]

    def forward(self, module: Any, positions: Tensor) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=positions.device)
        return type(module).forward(module, like, positions, **dict(self.options))

    def __call__(self, module: nn.Module, step: Mapping[str, Any], positions: Tensor) -> list[Tensor]:
        return rope_tables(module, lambda *args: tensors_in(self.forward(*args)), positions, step["rope_lengths"])


HostCall = RopeCall | RecurrentCall | UntracedCall
OF_THE_BATCH = -2  # in place of a call's number: an untraced module's results that have no row for each token


def _numbered(calls: list[HostCall], call: HostCall) -> int:
    if call not in calls:
        calls.append(call)
    return calls.index(call)


def _trace_rope(calls: list[HostCall], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    named = inspect.signature(type(module).forward).bind(module, *args, **kwargs).arguments
    (_, _), (_, like), (_, positions), *options = named.items()
    call = RopeCall(like.dtype, tuple(options))
    with torch_private.disable_current_modes():
        sample = call.forward(private_copy(module, "cpu"), torch.zeros(1, 1, dtype=torch.long, device="cpu"))
    tables = [positions.new_empty(1, positions.shape[1], *t.shape[2:], dtype=t.dtype) for t in tensors_in(sample)]
    results = iter(markers.opaque([positions], tables, _numbered(calls, call)))
    return pytree.tree_map_only(Tensor, lambda _: next(results), sample)


def _trace_recurrent(
    calls: list[HostCall], call: RecurrentCall, module: nn.Module, *args: Any, **kwargs: Any
) -> Tensor:
    declared = inspect.signature(type(module).forward).parameters  # models hand rope to layers that do not ask for it
    kwargs = {name: item for name, item in kwargs.items() if name in declared}
    hidden_states, *others = tensors_in((args, kwargs))
    if others:
        raise Untraceable("a recurrent layer must take no tensor but its hidden states")
    return markers.opaque([hidden_states], [hidden_states], _numbered(calls, call))[0]


def _trace_untraced(calls: list[HostCall], scopes: Scopes, signature: Signature, /, *args: Any, **kwargs: Any) -> Any:
    leaves, tree = pytree.tree_flatten((args, kwargs))
    operands = tensors_in(leaves)
    if tree != signature.argument_tree or not signature.accepts(leaves):
        raise Untraceable("its arguments for a long sequence are not like those for a short one")
    tokens = signature.tokens(operands)

    def results(types: list[TensorType], number: int) -> Any:
        like = [operands[0].new_empty(each.shape(tokens), dtype=each.dtype) for each in types]
        return iter(markers.opaque(operands, like, number) if like else ())

    types = [leaf for leaf in signature.results if isinstance(leaf, TensorType)]
    call = UntracedCall(signature, scopes.path.removeprefix(f"{scopes.layer}."))
    rows = results(list(filter(has_rows, types)), _numbered(calls, call))
    others = results([each for each in types if not has_rows(each)], OF_THE_BATCH)
    leaves = [
        next(rows if has_rows(leaf) else others) if isinstance(leaf, TensorType) else size_at(leaf, tokens)
        for leaf in signature.results
    ]
    return pytree.tree_unflatten(leaves, signature.result_tree)


def install_host_calls(model: nn.Module, untraced: Mapping[str, Untraced], scopes: Scopes) -> list[HostCall]:
    """Makes each such module of a borrowed model trace as a marker. Returns the calls, which the markers index."""
    calls: list[HostCall] = []
    for module in model.modules():
        if depends_on_length(module):
            module.forward = functools.partial(_trace_rope, calls, module)
    for module, call in find_recurrent(model).items():
        module.forward = functools.partial(_trace_recurrent, calls, call, module)
    for path, each in untraced.items():  # Its hooks run with it.
        stub = functools.partial(_trace_untraced, calls, scopes, each.signature)
        setattr(model.get_submodule(path), torch_private.CALL, stub)
    return calls
