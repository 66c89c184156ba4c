"""Traces a model's own forward, on one sequence of symbolic length and with no cache, to a functional ATen graph."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from mixpass import torch_private
from mixpass.compiler import markers
from mixpass.compiler.builder import add_input, replace
from mixpass.compiler.trace.branches import BranchRecorder, Untraceable
from mixpass.compiler.trace.collectives import FunctionalCollectives, sharding_unguarded
from mixpass.compiler.trace.copy_layers import TracedLayer, copy_layer
from mixpass.compiler.trace.host_calls import HostCall, install_host_calls
from mixpass.compiler.trace.identical_layers import LayerCall, ShapeOnlyTrace, find_layers, tensors_in
from mixpass.compiler.trace.out_of_place import out_of_place
from mixpass.compiler.trace.scopes import Scopes
from mixpass.compiler.trace.source import raising_line
from mixpass.compiler.trace.stand_ins import is_stored, use_stand_ins
from mixpass.compiler.trace.untraced import Untraced
from mixpass.hf.adapters import use_traceable_adapters
from mixpass.hf.model import borrowed, context_length, named_tensors, use_traceable_code
from mixpass.hf.placement import Placement, drop_moving_hooks
from mixpass.patterns.graph import Scope, arguments, aten, dynamic_dims, op, shape, size
from mixpass.torch_private import local_part, pytree

LONG = 1 << 17
READS_VALUES = "reads a tensor's values in Python"
NEEDS_VALUES = {
    "DataDependentOutputException": READS_VALUES,
    "GuardOnDataDependentSymNode": READS_VALUES,
    "DynamicOutputShapeException": "gives a result whose size depends on a tensor's values",
    "UnsupportedOperatorException": "runs only on real tensors",
}
TOO_LONG = "If it cannot take a sequence as long as config.max_position_embeddings, set that to what it can."

LayerRunner = Callable[..., Any]


class CaptureError(Exception):
    def __init__(self, scope: Scope, reason: str, advice: str = "") -> None:
        super().__init__(scope, reason, advice)
        self.scope, self.reason, self.advice = scope, reason, advice


class ModelRaised(CaptureError):
    """An error of the model's own, which the example's length may have caused."""


@dataclass
class Capture:
    """The graph maps `input_ids` [1, length] to logits. It holds for the lengths that satisfy `guards`."""

    graph: Graph
    length: sympy.Symbol
    guards: list[tuple[sympy.Basic, Scope]]
    longest: int
    weights: list[str | Tensor]  # a path in the model, or a tensor that has none
    calls: list[HostCall]
    copied_layers: int = 0  # identical to an earlier one, and so not traced
    one_token_tests: list[tuple[sympy.Basic, Scope]] = field(default_factory=list)  # which `guards` do not cover
    layer_calls: list[LayerCall] = field(default_factory=list)  # at the length `longest`


def _polar(magnitude: Tensor, angle: Tensor) -> Tensor:
    """A decomposition of `torch.polar`, whose fake implementation would specialize the length."""
    return torch.view_as_complex(torch.stack([magnitude * angle.cos(), magnitude * angle.sin()], dim=-1))


class _NoWeightReads(TorchFunctionMode):
    """Refuses `tolist()` and `numpy()` on a weight: the values would be baked into the graph, and go stale."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy) and is_stored(args[0]):
            raise Untraceable(f"it reads a weight's values in Python, with {function.__name__}()")
        return function(*args, **(kwargs or {}))


class _Weights:
    """Lifts each tensor that the forward reads to a graph input, so that a step reads its current values."""

    def __init__(self, graph: Graph, traced: dict[str, Tensor], mode: torch_private.FakeTensorMode) -> None:
        self.graph, self.mode = graph, mode
        self.paths = {id(local_part(tensor)): path for path, tensor in reversed(traced.items())}
        self.inputs: dict[int, Node] = {}
        self.sources: list[str | Tensor] = []

    def input(self, tensor: Tensor) -> Node:
        if id(tensor) not in self.inputs:
            name, source = self.paths.get(id(tensor), "constant").replace(".", "_"), ("weights", len(self.sources))
            self.inputs[id(tensor)] = add_input(self.graph, name, source, self.mode.from_tensor(tensor.detach()))
            self.sources.append(self.paths.get(id(tensor), tensor))
        return self.inputs[id(tensor)]

    def lift_all(self, module: GraphModule) -> None:
        for node in self.graph.find_nodes(op="get_attr"):
            tensor = getattr(module, node.target)
            if tensor.ndim == 0 and all(op(user) is aten.lift_fresh_copy for user in node.users):
                node.op, node.target, node.args = "call_function", aten.full.default, ([], tensor.item())
                node.kwargs = {"dtype": tensor.dtype, "device": tensor.device}
            else:
                replace(node, self.input(tensor))


class _LayerReuse:
    """Traces the first layer of each kind between two markers, and leaves one marker for each identical layer."""

    def __init__(self, shape_trace: ShapeOnlyTrace) -> None:
        self.calls, self.originals = shape_trace.calls, shape_trace.originals()
        self.markers: list[list[Node]] = []
        self.results: dict[int, Any] = {}

    def _mark(self, operands: list[Tensor], like: list[Tensor]) -> list[Tensor]:
        results = markers.opaque(operands, like, -1)
        mode = get_proxy_mode()
        assert mode is not None
        self.markers[-1].append(
            next(node for node in reversed(mode.tracer.graph.nodes) if node.target is markers.opaque)
        )
        return results

    def layer(self, path: str, layer: nn.Module, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        index = len(self.markers)
        self.markers.append([])
        operands = tensors_in((args, kwargs))
        if self.originals.count(self.originals[index]) == 1:
            return run(*args, **kwargs)
        if self.originals[index] == index:
            self._mark([*operands, *self.calls[index].weights], [])
            result = self.results[index] = run(*args, **kwargs)
            self._mark(tensors_in(result), [])
            return result
        like = self.results[self.originals[index]]
        results = iter(self._mark(operands, tensors_in(like)))
        return pytree.tree_map_only(Tensor, lambda _: next(results), like)

    def fill_in(self, graph: Graph, weights: _Weights) -> None:
        """Copies the traced layers over their markers. It adds their weights itself, as the tracer is slow at that."""
        for index, first in enumerate(self.originals):
            if first != index:
                original = TracedLayer(self.calls[first].path, *self.markers[first])
                call = self.calls[index]
                copy_layer(graph, self.markers[index][0], call.path, original, list(map(weights.input, call.weights)))


@contextmanager
def _instrumented(
    original: Any,
    placement: Placement,
    untraced: Mapping[str, Untraced],
    mode: torch_private.FakeTensorMode,
    scopes: Scopes,
    run_layer: LayerRunner,
) -> Iterator[tuple[Any, list[HostCall]]]:
    """Yields a copy of the model that is ready to trace, and the host calls that stay outside the graph."""
    with (
        borrowed(original, True) as model,
        torch.no_grad(),
        torch_private.compiling_state_context(),
        sdpa_kernel(SDPBackend.MATH),
        # FakeTensorMode logs a traceback for each error, which is reported anyway.
        patch.object(logging.getLogger(torch_private.FakeTensorMode.__module__), "disabled", True),
    ):
        drop_moving_hooks(model)
        if not placement.in_one_place:
            use_stand_ins(model, placement.main, mode)
        use_traceable_code(model)
        use_traceable_adapters(model)
        calls = install_host_calls(model, untraced, scopes)
        layers, embedding, head = find_layers(model), model.get_input_embeddings(), model.get_output_embeddings()
        for path, module in model.named_modules():
            call = getattr(module, torch_private.CALL)
            if module is embedding:
                call = functools.partial(lambda run, *a, **k: markers.mark(run(*a, **k), "embeddings"), call)
            if module is head:
                call = functools.partial(lambda run, x, *a, **k: run(markers.mark(x, "hidden_states"), *a, **k), call)
            if path in layers:
                call = functools.partial(run_layer, path, module, call)
            setattr(module, torch_private.CALL, functools.partial(scopes.run, path, path in layers, call))
        try:
            with mode, sharding_unguarded(scopes.shape_env):
                yield model, calls
        except Exception as error:
            raise _in_plain_words(error, scopes) from error


def _in_plain_words(error: Exception, scopes: Scopes) -> CaptureError:
    kind, cause = type(error).__name__, str(error).strip().partition("\n")[0]
    scope = Scope(scopes.path, raising_line(error))
    if isinstance(error, Untraceable):
        return CaptureError(scope, cause)
    if kind in NEEDS_VALUES or scopes.called == "numpy":
        return CaptureError(scope, f"{scopes.called} {NEEDS_VALUES.get(kind, READS_VALUES)}")
    return ModelRaised(scope, f"it raises {kind}: {cause}", "" if isinstance(error, AttributeError) else TOO_LONG)


def _attach_buffers(graph: Graph, weights: list[str | Tensor], model: nn.Module, placement: Placement) -> None:
    """Puts each buffer's real value on its placeholder, so that a matcher can read a mask that the model stores."""
    tensors = named_tensors(model)
    for node in graph.find_nodes(op="placeholder"):
        kind, number = node.meta["source"]
        if kind == "weights":
            tensor = tensors[weight] if isinstance(weight := weights[number], str) else weight
            if not isinstance(tensor, nn.Parameter):
                node.meta["tensor"] = placement.offloaded[weight](torch.device("cpu")) if tensor.is_meta else tensor


def capture(model: Any, placement: Placement, untraced: Mapping[str, Untraced], as_one_token: bool = False) -> Capture:
    """Traces the model at a long example length, or at its context length if that fails.

    With `as_one_token`, it takes the branches that the model has for a single token.
    """
    context = context_length(model)
    try:
        return _capture(model, placement, untraced, max(context, LONG), as_one_token)
    except CaptureError as error:
        if context >= LONG or not isinstance(error, ModelRaised):
            raise
        return _capture(model, placement, untraced, context, as_one_token)


def _logits(model: Any, scopes: Scopes, input_ids: Tensor) -> Tensor:
    with FunctionalCollectives(), scopes:
        logits: Tensor = model(input_ids=input_ids, use_cache=False, return_dict=True).logits
    return logits


def _trace_shapes(
    model: Any, placement: Placement, untraced: Mapping[str, Untraced], length: int
) -> tuple[ShapeOnlyTrace, dict[str, Tensor]]:
    """The trace at one length, and the weights that it saw."""
    trace, fixed = ShapeOnlyTrace(length), torch_private.FakeTensorMode(allow_non_fake_inputs=True)
    scopes, example = Scopes(ShapeEnv()), torch.zeros(1, length, dtype=torch.long, device=placement.main)
    with _instrumented(model, placement, untraced, fixed, scopes, trace.layer) as (clone, _):
        weights, fake = named_tensors(clone), fixed.from_tensor(example)
        with trace, _NoWeightReads():
            _logits(clone, scopes, fake)
    return trace, weights


def layers_that_only_pad(
    model: Any, placement: Placement, untraced: Mapping[str, Untraced], captured: Capture, block: int
) -> list[str]:
    """The layers that run the same ops for whole blocks of tokens as in the trace, but for padding."""
    blocks = captured.longest // block
    try:
        whole, _ = _trace_shapes(model, placement, untraced, blocks * block)
    except CaptureError:
        return []
    return [
        usual.path
        for usual, other in zip(captured.layer_calls, whole.calls, strict=False)
        if usual.ops_but_padding(blocks - 1) == other.ops_but_padding(blocks - 1)
    ]


def _check_tables(graph: Graph, length: sympy.Symbol, tokens: int) -> None:
    """`table[:length]` raises nothing for too short a table, nor does a fake tensor for an index past its end."""
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if size((named := arguments(node))["end"]) == length and not dynamic_dims(node):
            reason = f"it reads a table of {shape(node)[named['dim']]:,} rows, too few for {tokens:,} tokens"
            raise ModelRaised(node.meta["scope"], reason, TOO_LONG)


def _capture(
    model: Any, placement: Placement, untraced: Mapping[str, Untraced], longest: int, as_one_token: bool
) -> Capture:
    # A prime length is a multiple of no block size, so the trace takes no shortcut for aligned lengths.
    example = torch.zeros(1, sympy.prevprime(max(longest, 8)), dtype=torch.long, device=placement.main)

    def logits(input_ids: Tensor) -> Tensor:
        return _logits(clone, scopes, input_ids)

    shape_trace, first_seen = _trace_shapes(model, placement, untraced, example.shape[1])
    shape_env, reuse = BranchRecorder(as_one_token), _LayerReuse(shape_trace)
    scopes = shape_env.scopes
    mode = torch_private.FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True, static_shapes=True)
    mode.cache_enabled = False  # With a symbolic length, keeping an op's result costs more than its few hits save.
    dynamic: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.STATIC, DimDynamic.DYNAMIC])
    input_ids = mode.from_tensor(example, static_shapes=False, symbolic_context=dynamic)
    length = input_ids.shape[1].node.expr
    with (
        _instrumented(model, placement, untraced, mode, scopes, reuse.layer) as (clone, calls),
        torch_private.enable_python_dispatcher(),
    ):
        traced = named_tensors(clone)
        shape_trace.exchange(
            {id(first_seen[path]): tensor for path, tensor in traced.items() if tensor is not first_seen[path]}
        )
        functional = torch_private.dispatch_functionalize(logits, torch_private.FunctionalTensorMode())
        module = make_fx(functional, decomposition_table={aten.polar.default: _polar})(input_ids)

    if fixing := [scope for guard, scope in scopes.guards if guard == sympy.Eq(length, example.shape[1])]:
        raise CaptureError(fixing[0], "it holds for one number of tokens only")
    graph = module.graph
    _check_tables(graph, length, longest)
    (ids,) = graph.find_nodes(op="placeholder")
    ids.name = ids.target = "input_ids"
    ids.meta.update(source=("step", "input_ids"), varies=True)
    add_input(graph, "length", ("step", "length"), input_ids.shape[1])
    weights = _Weights(graph, traced, mode)
    weights.lift_all(module)
    out_of_place(graph)
    for node in graph.nodes:
        schema = torch_private.schema_of(node.target)
        if schema and schema.is_mutable:
            raise CaptureError(node.meta["scope"], "it changes a tensor that outlives the call")
    reuse.fill_in(graph, weights)
    _attach_buffers(graph, weights.sources, model, placement)
    weights.sources += [tensor for each in untraced.values() for tensor in each.constants]  # The version watches them.
    copied = len(reuse.originals) - len(set(reuse.originals))
    tests, layers = shape_env.one_token_tests, shape_trace.calls
    return Capture(graph, length, scopes.guards, example.shape[1], weights.sources, calls, copied, tests, layers)
