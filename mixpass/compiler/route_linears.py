"""Hands experts, and on the CPU all linear layers, to the backend's kernels."""

import torch
from torch.fx import Graph

from mixpass import ops
from mixpass.compiler.builder import Builder, prune, replace
from mixpass.patterns.graph import shape, value
from mixpass.patterns.linear import match_experts, match_linear

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def route_linears(graph: Graph, backend: str) -> None:
    """Experts are traced as a gather of one weight for each row, which must never run as it stands."""
    build = Builder(graph)
    for node in list(graph.nodes):
        with build.before(node):
            if experts := match_experts(node):
                weight = build.permute(experts.weight, 0, 2, 1) if experts.transposed else experts.weight
                x = build.reshape(experts.x, shape(node)[0], shape(weight)[2])
                out = build(ops.routed_linear, x, weight, build.cast(experts.experts, torch.int64), backend)
                replace(node, build.reshape(out, *shape(node)))
            elif backend == "cpu" and (linear := match_linear(node)) and value(node).dtype in KERNEL_DTYPES:
                replace(node, build(ops.linear, linear.x, linear.weight, linear.bias, backend, example=value(node)))
    prune(graph)
