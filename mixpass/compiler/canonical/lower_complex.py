"""Lowers complex arithmetic, which some models use for rope, to pairs of reals: Inductor cannot fuse complex ops."""

from typing import Any

from torch.fx import Graph, Node

from mixpass.compiler.builder import Builder, prune
from mixpass.patterns.graph import MOVES, aten, inputs, op, operand, scalar_factor, shape, value

Pair = tuple[Node, Node]


def _multiply(build: Builder, left: Pair, right: Pair) -> Pair:
    (a, b), (c, d) = left, right
    ac, bd, ad, bc = (build(aten.mul.Tensor, x, y) for x, y in ((a, c), (b, d), (a, d), (b, c)))
    return build(aten.sub.Tensor, ac, bd), build(aten.add.Tensor, ad, bc)


def _parts(build: Builder, real: Node) -> Pair:
    return build(aten.select.int, real, -1, 0), build(aten.select.int, real, -1, 1)


def _as_pair(build: Builder, node: Node, pairs: dict[Any, Pair]) -> Pair | None:
    if op(node) is aten.view_as_complex:
        return _parts(build, operand(node))
    if op(node) is not aten.mul and op(node) not in MOVES:
        return None
    for source in inputs(node):
        if source.op == "placeholder" and value(source).is_complex() and source not in pairs:  # a cached table
            pairs[source] = _parts(build, build(aten.view_as_real.default, source))
    if op(node) is aten.mul and all(factor in pairs for factor in node.args):
        return _multiply(build, pairs[operand(node)], pairs[operand(node, 1)])
    if operand(node) in pairs and (op(node) in MOVES or scalar_factor(node) is not None):
        real, imaginary = pairs[operand(node)]
        return build.replay(node, real), build.replay(node, imaginary)
    return None


def lower_complex(graph: Graph, context: object = None) -> int:
    """Lowers complex multiplies and views. A complex value that reaches any other op stays as it is."""
    build = Builder(graph)
    pairs: dict[Any, Pair] = {}
    for node in list(graph.nodes):
        with build.before(node):
            if op(node) is aten.view_as_real and operand(node) in pairs:
                parts = [build.reshape(part, *shape(part), 1) for part in pairs[operand(node)]]
                node.replace_all_uses_with(build.cat(parts, -1))
            elif (pair := _as_pair(build, node, pairs)) is not None:
                pairs[node] = pair
    prune(graph)
    return len(pairs)
