"""Under expert parallelism, a rank multiplies only the rows that are routed to its own experts.

The traced code sends the others through the rank's last expert and then weights them by zero, so that every rank
would do the whole model's arithmetic.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph

from mixpass import ops
from mixpass.compiler.builder import Builder, replace
from mixpass.fp8_weights import routed_fp8_linear
from mixpass.patterns.graph import arguments, value
from mixpass.patterns.idle_rows import match_idle_rows


@ops.define(lambda x, idle, experts, weight, *_: x.new_empty(x.shape[0], weight.shape[1]))
def routed_linear_unless(
    x: Tensor,
    idle: Tensor,
    experts: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    block: Sequence[int],
    parts: int,
    backend: str,
) -> Tensor:
    """`routed_linear`, or with `scales` `routed_fp8_linear`, but the `idle` rows are zeros and cost nothing."""

    def routed(x: Tensor, experts: Tensor) -> Tensor:
        if scales is None:
            return ops.routed_linear(x, weight, experts, backend)
        return routed_fp8_linear(x, experts, weight, scales, block, parts, backend)

    if backend == "triton":  # its kernel passes over an expert that does not exist; to list the rows would take a wait
        return routed(x, experts.masked_fill(idle, len(weight))).masked_fill_(idle[:, None], 0)
    out, rows = x.new_zeros(len(x), weight.shape[1]), idle.logical_not().nonzero()[:, 0]
    return out.index_copy_(0, rows, routed(x[rows], experts[rows])) if len(rows) else out


def skip_idle_rows(graph: Graph) -> None:
    build, routed = Builder(graph), {ops.routed_linear, routed_fp8_linear}
    nodes = [node for target in routed for node in graph.find_nodes(op="call_function", target=target)]
    for node, idle in [(node, match_idle_rows(node, routed)) for node in nodes]:
        if idle is not None:
            named: dict[str, Any] = {"scales": None, "block": [], "parts": 1} | arguments(node)
            operands = (named[name] for name in ("experts", "weight", "scales", "block", "parts", "backend"))
            with build.before(node):
                replace(node, build(routed_linear_unless, named["x"], idle, *operands, example=value(node)))
