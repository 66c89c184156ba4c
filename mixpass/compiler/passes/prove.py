"""The proofs that many requests may share one row of tokens. These passes change nothing, and raise `Refusal`."""

from typing import Any

import sympy
import torch.distributed as dist
from torch.fx import Graph

from mixpass import torch_private
from mixpass.compiler import markers
from mixpass.compiler.context import Context
from mixpass.compiler.step_ops import sees_whole_step
from mixpass.patterns.graph import COLLECTIVES, Refusal, Scope, arguments, op, op_name, shape, value, varies
from mixpass.patterns.guards import excluded_lengths
from mixpass.patterns.tokenwise import prove_tokenwise


def check_tokenwise(graph: Graph, context: Context) -> int:
    """Outside the ops that see the whole step, each token's values depend on that token alone."""
    prove_tokenwise(graph, lambda node: sees_whole_step(node) or node.target is markers.mark)
    return sum(node.op == "call_function" and varies(node) for node in graph.nodes)


def check_collectives(graph: Graph, context: Context) -> int:
    """Each collective must carry tokens among the model's own ranks. The ranks later compare their lists of them."""
    for node in graph.nodes:
        if op(node) in COLLECTIVES and "group_name" in arguments(node):
            members = dist.get_process_group_ranks(torch_private.resolve_process_group(arguments(node)["group_name"]))
            if not set(members) <= set(context.ranks.members):
                raise Refusal(node, f"its {op_name(node)} reaches ranks that hold no shard of this model's weights")
            if not varies(node):
                raise Refusal(node, f"its {op_name(node)} gathers a weight, and mixpass computes on the shards alone")
            extents = [extent if isinstance(extent, int) else "tokens" for extent in shape(node)]
            context.collectives += (f"{node.meta['scope']}: {op_name(node)} of {extents} {value(node).dtype}",)
    return len(context.collectives)


def check_guards(graph: Graph, context: Context) -> int:
    """The traced Python takes the same branches at every length, unless it only pads or rebuilds a table."""
    captured = context.captured
    failing: dict[str, list[tuple[sympy.Basic, Scope, list[int]]]] = {}
    for guard, path in captured.guards:
        lengths = excluded_lengths(guard, captured.length, context.paging.shortest(path), captured.longest)
        if lengths and not _only_pads(guard, path, context):
            failing.setdefault(path, []).append((guard, path, lengths))
    tables: set[tuple[Any, ...]] = set()
    for (guard, path, (length, *_)), *_ in failing.values():
        short = sorted({lengths[end] for _, _, lengths in failing[path] for end in (0, -1)})
        beyond = {captured.length: sympy.Integer(short[-1] + 1)}
        if (path, *short) not in tables and all(_is_threshold(each, beyond) for each, *_ in failing[path]):
            tables |= {(twin, *short) for twin in context.growing_tables(path, short, short[-1] + 1)}
        if (path, *short) not in tables:
            condition = guard.xreplace({captured.length: sympy.Symbol("length")})
            reason = f"it takes another branch at {length} tokens than at {captured.longest} (it tests {condition})"
            context.report.refuse(path, reason)
            break
    return len(captured.guards)


def _only_pads(guard: sympy.Basic, path: str, context: Context) -> bool:
    sizes = context.paging.blocks_asked_about(guard, path)
    return any(f"{path}.".startswith(f"{layer}.") for size in sizes for layer in context.layers_that_only_pad(size))


def _is_threshold(guard: sympy.Basic, beyond: dict[sympy.Symbol, sympy.Integer]) -> bool:
    """Whether the guard holds from this length on."""
    is_inequality = guard.is_Relational and guard.rel_op not in ("==", "!=")
    return bool(is_inequality and (guard.lhs - guard.rhs).is_polynomial() and guard.xreplace(beyond))
