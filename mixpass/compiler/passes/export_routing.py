"""Adds each router's choice of experts to the graph's results. The step has computed it anyway."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.context import Context
from mixpass.compiler.step_ops import keep_rows
from mixpass.patterns.graph import arguments, aten, inputs, numel, op, operand, scope, shape, varies

IDS = {ops.fused_experts: "ids", ops.routed_matmul: "experts"}  # the argument that picks the experts
ELEMENTWISE = {aten.reshape, aten._to_copy, aten.masked_fill, aten.where}  # besides those that are tagged


class Router(NamedTuple):
    path: str
    top_k: int  # 0 unless its ids are one tensor [tokens, top-k]
    trimmed: bool  # whether it has rows only for the tokens whose hidden states were asked for


def _is_ids(node: Node) -> bool:
    result = node.meta.get("val")
    return varies(node) and isinstance(result, Tensor) and result.dtype in (torch.int32, torch.int64)


def _as_chosen(ids: Node) -> Node:
    """The ids before any reordering, or arithmetic such as expert parallelism's, which numbers each rank's from 0."""
    if op(ids) in (aten.permute, aten.select, aten.clone):
        return _as_chosen(operand(ids))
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
            tokens, *others = [extent for extent in shape(ids) if extent != 1] or [1]
            one_of_several = any(other is not ids and each.path == scope(node) for other, each in routers.items())
            plain = tokens == context.captured.length and not one_of_several
            routers[ids] = Router(scope(node), int(math.prod(others)) if plain else 0, cut is not None and ids >= cut)
    output = graph.output_node()
    output.args = ((*operand(output), *routers),)
    output.meta["routers"] = tuple(routers.values())
    return len(routers)
