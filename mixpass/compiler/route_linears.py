"""Hands experts, and on the CPU all linear layers, to the backend's kernels."""

import torch
from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.builder import Builder, prune, replace
from mixpass.fp8_weights import dequantize_experts, routed_fp8_linear
from mixpass.kernels.interface import KERNEL_DTYPES
from mixpass.patterns.graph import shape, value
from mixpass.patterns.linear import ExpertsMatch, match_experts, match_linear


def _routed(build: Builder, match: ExpertsMatch, backend: str) -> Node:
    weight = build.permute(match.weight, 0, 2, 1) if match.transposed else match.weight
    x, experts = build.reshape(match.x, shape(match.x)[0], shape(weight)[2]), build.cast(match.experts, torch.int64)
    if weight.target is dequantize_experts:
        return build(routed_fp8_linear, x, experts, *weight.args[:4], backend)
    return build(ops.routed_linear, x, weight, experts, backend)


def route_linears(graph: Graph, backend: str) -> None:
    """Experts are traced as a gather of one weight for each row, which must never run as it stands."""
    build = Builder(graph)
    for node in list(graph.nodes):
        with build.before(node):
            if experts := match_experts(node):
                replace(node, build.reshape(_routed(build, experts, backend), *shape(node)))
            elif backend == "cpu" and (linear := match_linear(node)) and value(node).dtype in KERNEL_DTYPES:
                replace(node, build(ops.linear, linear.x, linear.weight, linear.bias, backend, example=value(node)))
    prune(graph)
