"""Keeps a step from merging an adapter into its base weight."""

from torch import Tensor
from torch.fx import Graph, Node

from mixpass.compiler.builder import Builder, prune, replace
from mixpass.compiler.step_ops import sees_whole_step
from mixpass.patterns.graph import MATMULS, aten, dynamic_dims, inputs, op, value, varies
from mixpass.patterns.linear import ExpertsMatch, LinearMatch, match_experts, match_linear
from mixpass.patterns.low_rank import match_low_rank


def _times(build: Builder, match: LinearMatch | ExpertsMatch, x: Node, weight: Node) -> Node:
    """The matched matmul, on another input and weight."""
    if isinstance(match, LinearMatch):
        return build(aten.mm.default, x, build.permute(weight, 1, 0))
    gathered = build(aten.index.Tensor, weight, [match.experts])
    return build(aten.bmm.default, *((x, gathered) if match.transposed else (gathered, x)))


def split_low_rank(graph: Graph, context: object = None) -> int:
    """`(W + s B A) x` becomes `W x + s B (A x)`, for linear layers and for experts."""
    build, count = Builder(graph), 0
    for node in list(graph.nodes):
        if (match := match_linear(node) or match_experts(node)) is None:
            continue
        (base, updates), dtype = match_low_rank(match.weight), value(match.x).dtype
        if not updates:
            continue
        with build.before(node):
            total = _times(build, match, match.x, build.cast(base, dtype))
            for update in updates:
                factors, x = [update.right, update.left], match.x
                for factor in reversed(factors) if isinstance(match, ExpertsMatch) and match.transposed else factors:
                    x = _times(build, match, x, build.hoisted(build.cast(factor, dtype)))
                total = build(aten.add.Tensor, total, build(aten.mul.Tensor, x, update.scale))
            if isinstance(match, LinearMatch) and match.bias:
                total = build(aten.add.Tensor, total, match.bias)
        replace(node, total)
        count += 1
    prune(graph)
    return count


def hoist_merged_weights(graph: Graph, context: object = None) -> int:
    """What still comes from a matmul of weights alone, such as DoRA's norm, is computed when the weights change."""
    build, merged, hoisted = Builder(graph), set[Node](), dict[Node, Node]()
    for node in [node for node in graph.nodes if node.op == "call_function" and not sees_whole_step(node)]:
        sources = [source for source in inputs(node) if source in merged]
        if varies(node):
            for source in sources:
                with build.before(node):
                    hoisted[source] = hoisted.get(source) or build.hoisted(source)
                node.replace_input_with(source, hoisted[source])
        elif (sources or op(node) in MATMULS) and isinstance(value(node), Tensor) and not dynamic_dims(node):
            merged.add(node)
    return len(hoisted)
