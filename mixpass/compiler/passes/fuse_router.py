"""For the Triton backend, makes an MoE router two launches: its matmul, and one op that chooses the experts."""

import operator
from dataclasses import astuple

from torch.fx import Graph

from mixpass.compiler.builder import Builder, prune, replace
from mixpass.compiler.context import Context
from mixpass.kernels.router import MAX_EXPERTS, MAX_TOP_K, Router
from mixpass.ops.router import choose_experts
from mixpass.patterns.graph import aten, is_float_cast, shape, value
from mixpass.patterns.linear import match_linear
from mixpass.patterns.router import match_router


def fuse_router(graph: Graph, context: Context) -> int:
    if context.backend != "triton":
        return 0
    for linear in filter(None, map(match_linear, graph.nodes)):
        # A router's weight is small enough to keep in both precisions, so no step casts it.
        if is_float_cast(linear.weight) and shape(linear.weight)[0] <= MAX_EXPERTS:
            linear.weight.meta["hoisted"] = True
    build, matches = Builder(graph), 0
    for top in graph.find_nodes(op="call_function", target=aten.topk.default):
        match = match_router(top)
        if not match or shape(match.logits)[1] > MAX_EXPERTS or match.settings["top_k"] > MAX_TOP_K:
            continue
        with build.before(top):
            bias = match.bias and build.reshape(match.bias, shape(match.logits)[1])
            settings = astuple(Router(**match.settings))
            chosen = build(choose_experts, match.logits, bias, value(match.weights).dtype, *settings)
            results = [build(operator.getitem, chosen, at, example=each) for at, each in enumerate(value(chosen))]
        replace(match.weights, results[0])
        replace(match.ids, results[1])
        matches += 1
    prune(graph)
    return matches
