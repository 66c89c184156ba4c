"""Hands experts, packed linear layers, and on the CPU all linear layers, to the backend's kernels."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.builder import Builder, prune, replace
from mixpass.compiler.context import Context
from mixpass.kernels.interface import INVARIANT, KERNEL_DTYPES
from mixpass.kernels.weights import INTERLEAVED, PLAIN, TILE_ROWS, WeightFormat
from mixpass.patterns.graph import aten, is_float_cast, operand, scope, shape, value
from mixpass.patterns.linear import (
    ExpertsMatch,
    GroupedMatch,
    LinearMatch,
    gathers_experts,
    match_experts,
    match_grouped,
    match_linear,
)


def stored_weight(weight: Node) -> tuple[Any, ...]:
    """The tensor, scales and format with which an op reads the weight where it lies."""
    return weight.args[:3] if weight.target is ops.dequantize else (weight, None, str(PLAIN))


def _routed(build: Builder, match: ExpertsMatch, backend: str) -> Node:
    weight = build.permute(match.weight, 0, 2, 1) if match.transposed else match.weight
    if 1 not in value(weight).stride()[1:]:
        weight = build.hoisted(weight)
    x, experts = build.reshape(match.x, shape(match.x)[0], shape(weight)[2]), build.cast(match.experts, torch.int64)
    return build(ops.routed_matmul, x, *stored_weight(weight), experts, None, backend)


def _has_kernel(match: LinearMatch | GroupedMatch, backend: str) -> bool:
    takes_plain = backend == "cpu" or backend.endswith(INVARIANT)
    return value(match.x).dtype in KERNEL_DTYPES and (takes_plain or match.weight.target is ops.dequantize)


def _dense(build: Builder, match: LinearMatch, backend: str, result: Any) -> Node:
    weight, scales, form = stored_weight(match.weight)
    if backend.startswith("cpu") and is_float_cast(weight) and value(weight).dtype == torch.float32:
        source = operand(weight)  # The kernels upcast it as they read it, so a router needs no copy in fp32.
        weight = source if value(source).dtype in KERNEL_DTYPES and value(source).stride(1) == 1 else weight
    results = build(ops.dense_matmul, match.x, [weight], [scales], form, [match.bias], backend, example=[result])
    return build(operator.getitem, results, 0, example=result)


def _equal_parts(build: Builder, weight: Node, count: int) -> list[Node]:
    """Views of the weight's rows. A packed weight stays packed, unless a tile or a block of scales would be cut."""
    rows = len(value(weight)) // count
    if weight.target is ops.dequantize:
        codes, scales, text = stored_weight(weight)
        form = WeightFormat.parse(text)
        if form.parts == 1 and rows % (TILE_ROWS if value(codes).dtype == INTERLEAVED else form.block[0]) == 0:
            parts = zip(_equal_parts(build, codes, count), _equal_parts(build, scales, count), strict=True)
            return [build(ops.dequantize, *part, *weight.args[2:]) for part in parts]
    return [build.take(weight, 0, range(part * rows, (part + 1) * rows)) for part in range(count)]


def _grouped(build: Builder, match: GroupedMatch, backend: str, matmul: Node) -> Node:
    (groups, rows, outputs), results = shape(matmul), []
    like = value(matmul)[0].contiguous()
    for group, weight in enumerate(_equal_parts(build, match.weight, int(groups))):
        x = build(aten.select.int, match.x, 0, group)
        results.append(_dense(build, LinearMatch(x, weight, None), backend, like))
    return build.permute(build.reshape(build.cat(results, 1), rows, groups, outputs), 1, 0, 2)


def route_linears(graph: Graph, context: Context) -> int:
    """Replaces the traced forms that copy weights: a gather of one expert for each row, and a dequantized weight.

    Any that remain go into the report.
    """
    build, backend, report = Builder(graph), context.backend, context.report
    for node in list(graph.nodes):
        with build.before(node):
            if experts := match_experts(node):
                replace(node, build.reshape(_routed(build, experts, backend), *shape(node)))
            elif (linear := match_linear(node)) and _has_kernel(linear, backend):
                replace(node, _dense(build, linear, backend, value(node)))
            elif (grouped := match_grouped(node)) and _has_kernel(grouped, backend):
                replace(node, _grouped(build, grouped, backend, node))
    prune(graph)
    for node in graph.find_nodes(op="call_function", target=ops.dequantize):
        if value(node).ndim > 2:
            report.refuse(scope(node), "it reads packed experts in a way that would dequantize them all")
        node.update_arg(4, backend)
        node.meta["hoisted"] = True
    for path, node in {scope(node): node for node in filter(gathers_experts, graph.nodes)}.items():
        reader = getattr(next(iter(node.users)).target, "overloadpacket", None)
        size = value(operand(node))[0].nbytes / 1e6
        report.slow[path] = (
            f"its experts do not match the routed op, since {getattr(reader, '__name__', 'another op')} reads their "
            f"gathered weights where a batched matmul should. Each step copies {size:,.3g} MB for every routed token"
        )
    return sum(node.target in (ops.dense_matmul, ops.routed_matmul) for node in graph.nodes)
