"""Under `deterministic=True`, takes out of the graph the library calls that pick an algorithm by the batch's size."""

import torch
from torch.fx import Graph, Node

from mixpass.compiler.builder import Builder, replace
from mixpass.compiler.context import Context
from mixpass.kernels.interface import INVARIANT
from mixpass.patterns.graph import MATMULS, Refusal, all_reduce, arguments, aten, op, value, varies


def _as_sum(build: Builder, matmul: Node) -> Node:
    """The matmuls that are left are small, such as rope's and those that mix residual streams. Inductor fuses this."""
    dtype = value(matmul).dtype
    left, right = (build.cast(side, torch.promote_types(dtype, torch.float32)) for side in matmul.args)  # type: ignore[arg-type]
    terms = build(aten.mul.Tensor, build(aten.unsqueeze.default, left, -1), build(aten.unsqueeze.default, right, -3))
    return build.cast(build(aten.sum.dim_IntList, terms, [-2]), dtype)


def make_batch_invariant(graph: Graph, context: Context) -> int:
    if not context.backend.endswith(INVARIANT):
        return 0
    build, changed = Builder(graph), 0
    for node in list(filter(varies, graph.nodes)):
        if op(node) is all_reduce and len(context.ranks.members) > 2:
            raise Refusal(node, "deterministic=True takes at most two ranks: more add their shares in no fixed order")
        if op(node) in MATMULS:
            with build.before(node):
                replace(node, _as_sum(build, node))
        elif op(node) is aten.topk:
            named = arguments(node)
            node.args, node.kwargs = (named["self"], named["k"], named["dim"], named["largest"], True), {}
        changed += op(node) in (*MATMULS, aten.topk)
    return changed
