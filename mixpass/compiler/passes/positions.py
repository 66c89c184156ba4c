"""Makes the tokens' positions an input. The traced forward counts them from 0; in a packed step it cannot."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from mixpass.compiler.builder import Builder, mark_varying, replace
from mixpass.compiler.context import Context
from mixpass.patterns.elements import counting
from mixpass.patterns.graph import (
    Size,
    ancestors,
    arguments,
    aten,
    dynamic_dims,
    is_size,
    op,
    operand,
    shape,
    size,
    value,
    varies,
)


def _from_counter(build: Builder, node: Node, counter: Node) -> Node | None:
    (length,) = shape(counter)
    if (found := counting(node, length)) is not None:
        first, step = found
        counted = build(aten.mul.Tensor, counter, step) if step != 1 else counter
        counted = build(aten.add.Tensor, counted, first) if first else counted
        return build.reshape(build.cast(counted, value(node).dtype), *shape(node))
    if op(node) is aten.slice and not dynamic_dims(operand(node)):
        named = arguments(node)
        if shape(node)[named["dim"]] == length and not named["start"] and named["step"] == 1:
            return build(aten.index_select.default, operand(node), named["dim"], counter)  # a table's first rows
    return None


def _first_rows(build: Builder, table: Node, dim: int, length: Size) -> Node | None:
    """A table that is computed for more rows than there are tokens, computed for the tokens alone.

    That gives its first rows if each row is computed by itself, which `check_tokenwise` proves of the result.
    """
    rows = shape(table)[dim]
    if rows == length:
        return table
    nodes = sorted(node for node in ancestors([table]) if isinstance(value(node), torch.Tensor) and dynamic_dims(node))
    sizes = {size(source) for node in nodes for source in node.all_input_nodes if is_size(source)}
    if varies(table) or sizes | {shape(node)[at] for node in nodes for at in dynamic_dims(node)} != {rows}:
        return None
    copies: dict[Node, Any] = {}
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), lambda at: length if is_size(at) else copies.get(at, at))
        with build.before(node):
            copies[node] = build(node.target, *args, **kwargs)
    return copies.get(table)


def _rows_of_the_tokens(build: Builder, node: Node, length: Size) -> Node | None:
    """`table[position_ids]` or `table[:length]`, where the table's own size follows the length."""
    if op(node) not in (aten.index, aten.index_select, aten.embedding, aten.slice):
        return None
    named = arguments(node)
    if op(node) is aten.index:
        *whole, index = named["indices"]
        dim, in_order = len(whole), not any(whole)
    else:
        dim, index = named.get("dim", 0), named.get("index", named.get("indices"))
        in_order = index is not None or (shape(node)[dim] == length and not named["start"] and named["step"] == 1)
    if not in_order or (index is not None and (varies(index) or counting(index, length) != (0, 1))):
        return None
    if (table := _first_rows(build, operand(node), dim, length)) is None:
        return None
    with build.before(node):
        return build.reshape(table, *shape(node))


def feed_positions(graph: Graph, context: Context) -> int:
    counters = [context.positions, *context.paging.counters]  # They number the tokens, and the groups of each size.
    build, matches = Builder(graph), 0
    for node in list(graph.nodes):
        if rows := _rows_of_the_tokens(build, node, context.captured.length):
            replace(node, rows)
    for node in reversed(list(graph.nodes)):
        if node.op != "call_function":
            continue
        if not node.users:
            graph.erase_node(node)
        elif not varies(node) and isinstance(value(node), torch.Tensor):
            with build.before(node):
                fed = next(filter(None, (_from_counter(build, node, counter) for counter in counters)), None)
            if fed is not None:
                replace(node, fed)
                matches += 1
    mark_varying(graph)
    return matches
