"""Replaces each MoE block with one `fused_experts` op, and reports why any other experts stay as they are."""

import math

import torch
from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.builder import Builder, prune, replace
from mixpass.compiler.context import Context
from mixpass.compiler.passes.route_linears import stored_weight
from mixpass.kernels.interface import KERNEL_DTYPES
from mixpass.patterns.experts import MoEMatch, match_moe, never_negative
from mixpass.patterns.graph import Refusal, Size, aten, numel, scope, shape, value

SKIPPED = -1


def _ids(build: Builder, match: MoEMatch, tokens: Size) -> Node:
    ids = build.cast(build.reshape(match.ids, tokens, match.top_k), torch.int64)
    if not never_negative(match.ids):  # The model's indexing counts those from the end, where the op would skip them.
        from_the_end = build(aten.add.Tensor, ids, shape(match.down)[0])
        ids = build(aten.where.self, build(aten.lt.Scalar, ids, 0), from_the_end, ids)
    if match.unused is not None:
        ids = build(aten.masked_fill.Scalar, ids, build.reshape(match.unused, tokens, match.top_k), SKIPPED)
    return ids


def _fused(build: Builder, match: MoEMatch, backend: str) -> Node:
    width = shape(match.down)[1]
    tokens = numel(match.x) // width
    x, routing = build.reshape(match.x, tokens, width), build.reshape(match.routing, tokens, match.top_k)
    routing = build.cast(routing, torch.float32)  # Here, Inductor rounds it alike whoever calls the kernel.
    operands = x, _ids(build, match, tokens), routing, *stored_weight(match.gate_up), *stored_weight(match.down)
    return build.reshape(
        build(ops.fused_experts, *operands, match.activation, match.limit, backend), *shape(match.result)
    )


def _verdict(match: MoEMatch) -> str:
    experts, hidden, intermediate = shape(match.down)
    dtype = str(value(match.x).dtype).removeprefix("torch.")
    formats = dict.fromkeys(stored_weight(weight)[2].split()[0] for weight in (match.gate_up, match.down))
    limit = f" with limit {match.limit:g}" if match.limit < math.inf else ""
    return (
        f"fused: MoE, top {match.top_k} of {experts} experts; hidden {hidden}, intermediate {intermediate}, "
        f"{match.activation}{limit}, {' and '.join(formats).replace('plain', dtype)} weights"
    )


def fuse_experts(graph: Graph, context: Context) -> int:
    build, verdicts, matches = Builder(graph), context.report.experts, []
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        try:
            if (match := match_moe(node)) and value(match.x).dtype not in KERNEL_DTYPES:
                raise Refusal(node, f"no kernel computes in {value(match.x).dtype}")
        except Refusal as refusal:
            # A down projection is no first one either, but by then its block has a verdict.
            verdicts.setdefault(scope(node), f"not fused: {refusal.reason}")
            continue
        if match:
            verdicts[scope(node)] = _verdict(match)
            matches.append(match)
    for match in reversed(matches):  # One block's result may be the next one's input.
        with build.before(match.result):
            replace(match.result, _fused(build, match, context.backend))
    prune(graph)
    return len(matches)
