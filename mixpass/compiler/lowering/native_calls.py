"""Points a compiled subgraph's matmuls straight at the C++ kernels, past the Python that picks a backend.

Between two matmuls a CPU's caches hold little but weights, so each line of Python there costs several times as much
as it would in a loop.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from mixpass import ops
from mixpass.kernels.cpu import backend as cpu
from mixpass.kernels.interface import ACTIVATIONS
from mixpass.kernels.weights import WeightFormat
from mixpass.ops.offloaded import reads_offloaded
from mixpass.patterns.graph import arguments, aten

Call = tuple[Any, ...]  # a native op, and then its arguments


def _numbers(formats: str) -> list[int]:
    return [number for form in formats.split(",") for number in cpu.format_numbers(WeightFormat.parse(form))]


def _dense(graph: Graph, node: Node, dtype: torch.dtype | None = None) -> Node:
    cast = graph.call_function(aten.to.dtype, (node, dtype)) if dtype else node
    return graph.call_function(aten.contiguous.default, (cast,))


def _dense_matmul(graph: Graph, named: dict[str, Any]) -> Call | None:
    if cpu.FAST_BF16_MATMUL and not any(named["scales"]):
        return None  # With AMX, the Python picks by the number of rows.
    weights = named["weights"], named["scales"], _numbers(named["formats"])
    return cpu.load().linears, _dense(graph, named["x"]), *weights, named["biases"]


def _routed_matmul(graph: Graph, named: dict[str, Any]) -> Call | None:
    if named["idle"] is not None:
        return None
    weight = named["weight"], named["scales"], _numbers(named["form"])
    return cpu.load().routed_linear, _dense(graph, named["x"]), *weight, _dense(graph, named["experts"])


def _fused_experts(graph: Graph, named: dict[str, Any]) -> Call:
    tokens = _dense(graph, named["x"]), _dense(graph, named["ids"]), _dense(graph, named["routing"], torch.float32)
    gate_up, down = ((named[w], named[f"{w}_scales"], _numbers(named[f"{w}_format"])) for w in ("gate_up", "down"))
    activation = list(ACTIVATIONS).index(named["activation"])
    return cpu.load().fused_experts, *tokens, *gate_up, *down, activation, named["limit"]


NATIVE = {ops.dense_matmul: _dense_matmul, ops.routed_matmul: _routed_matmul, ops.fused_experts: _fused_experts}


def call_natively(module: GraphModule) -> GraphModule:
    graph = module.graph
    for node in [node for node in graph.nodes if node.target in NATIVE and not reads_offloaded(node)]:
        named = arguments(node)
        with graph.inserting_before(node):
            if named["backend"] == "cpu" and (call := NATIVE[node.target](graph, named)):
                node.target, node.args = call[0], call[1:]
    module.recompile()
    return module
