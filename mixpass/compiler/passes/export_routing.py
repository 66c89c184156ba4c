"""Adds each router's choice of experts to the graph's results. The step has computed it anyway."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.context import Context
from mixpass.compiler.step_ops import keep_rows
from mixpass.patterns.graph import arguments, aten, inputs, numel, op, operand, size, varies

IDS = {ops.fused_experts: "ids", ops.routed_matmul: "experts"}  # the argument that picks the experts
ELEMENTWISE = {aten.reshape, aten._to_copy, aten.masked_fill, aten.where}  # besides those that are tagged


class Router(NamedTuple):
    top_k: int
    trimmed: bool  # whether it has rows only for the tokens whose hidden states were asked for


def _is_ids(node: Node) -> bool:
    result = node.meta.get("val")
    return varies(node) and isinstance(result, Tensor) and result.dtype in (torch.int32, torch.int64)


def _as_chosen(ids: Node) -> Node:
    """The ids before any arithmetic on them, such as expert parallelism's, which numbers each rank's from zero."""
    if op(ids) in ELEMENTWISE or torch.Tag.pointwise in getattr(ids.target, "tags", ()):
        chosen = {_as_chosen(source) for source in inputs(ids) if _is_ids(source) and numel(source) == numel(ids)}
        if len(chosen) == 1:
            return chosen.pop()
    return ids


def export_routing(graph: Graph, context: Context) -> int:
    routers, cut = dict[Node, Router](), next(iter(graph.find_nodes(op="call_function", target=keep_rows)), None)
    for node in graph.nodes:
        if node.target in IDS:
            ids = _as_chosen(arguments(node)[IDS[node.target]])
            if isinstance(top_k := size(numel(ids) / context.captured.length), int):
                routers[ids] = Router(top_k, cut is not None and ids >= cut)
    output = graph.output_node()
    output.args = ((*operand(output), *routers),)
    output.meta["routers"] = tuple(routers.values())
    return len(routers)
