"""Canonicalizes the many ways to write attention into the few that the matcher reads.

Afterwards softmax is one op over the last axis, what all heads share is computed once and broadcast last, and an
up-projection is a matmul on rows of the latent.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch.fx import Graph, Node, map_arg

from mixpass.compiler.builder import Builder, prune, replace
from mixpass.compiler.canonical.distribute_values import distribute_values
from mixpass.compiler.canonical.recompose_softmax import recompose_softmax
from mixpass.patterns.evaluate import JOINS, Evaluator, Path
from mixpass.patterns.graph import (
    MATMULS,
    MOVES,
    Refusal,
    Size,
    arguments,
    aten,
    inputs,
    is_float_cast,
    is_size,
    op,
    operand,
    scalar_factor,
    shape,
    value,
    varies,
)
from mixpass.patterns.scores import attention_softmaxes, split_scores, weighted_sum


def _is_pointwise(node: Node) -> bool:
    return op(node) is aten._to_copy or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _with_one(extents: Sequence[Size], dim: int) -> list[Size]:
    return [1 if axis == dim else extent for axis, extent in enumerate(extents)]


def _unfolded(node: Node) -> tuple[Size, ...] | None:
    """The batch size and head count, if this matmul operand's first axis is the two flattened together."""
    source = shape(operand(node)) if op(node) is aten.reshape else ()
    return source[:2] if len(source) == 4 and source[0] != 1 and source[2:] == shape(node)[1:] else None


def _slice_of_cat(build: Builder, node: Node) -> Node | None:
    """If `node` slices within one operand of a `cat`, the same slice of that operand."""
    named, joined = arguments(node), operand(node)
    if op(joined) is not aten.cat or (named["dim"] - arguments(joined)["dim"]) % value(node).ndim:
        return None
    extent, start = shape(joined)[named["dim"]], 0
    if not isinstance(extent, int) or len(node.all_input_nodes) > 1:
        return None
    taken = range(extent)[named["start"] : named["end"] : named["step"]]
    for part in operand(joined):
        end = start + shape(part)[named["dim"]]
        if taken and start <= taken[0] and taken[-1] < end:
            return build.cast(build.take(part, named["dim"], [at - start for at in taken]), value(node).dtype)
        start = end
    return None


def _weight_second(build: Builder, matmul: Node) -> Node | None:
    """Rewrites `weight @ rows.T` as `(rows @ weight.T).T`."""
    weight, columns = inputs(matmul)
    path, evaluator = Path.behind(columns), Evaluator()
    labels = evaluator.numbered(path.source)
    if path.factor != 1 or not torch.equal(evaluator.move(labels, path.steps).mT.flatten(), labels.flatten()):
        return None
    rows = build.cast(build.reshape(path.source, *shape(columns)[:-3:-1]), value(columns).dtype)
    weight = build.permute(build.reshape(weight, *shape(weight)[-2:]), 1, 0)
    return build.reshape(build.permute(build(aten.mm.default, rows, weight), 1, 0), *shape(matmul))


class _Repeats:
    """Undoes broadcasts. `once(node, dim)` is the node with size 1 along `dim`, if it only repeats along that axis."""

    def __init__(self, build: Builder) -> None:
        self.build = build
        self.once = functools.cache(self._once)

    def _once(self, node: Node, dim: int) -> Node | None:
        build, extents, kind = self.build, shape(node), op(node)
        if dim < 0 or extents[dim] == 1:
            return node
        if kind is aten.reshape:
            whole = shape(operand(node))
            for axis in range(len(whole)):
                if whole[axis] == extents[dim] and math.prod(whole[:axis]) == math.prod(extents[:dim]):
                    source = self.once(operand(node), axis)
                    return source and build.reshape(source, *_with_one(extents, dim))
            return None
        if kind in (aten.permute, aten.select):
            moved = operand(node, 1)
            axis = moved[dim] % len(extents) if kind is aten.permute else dim + (moved % (len(extents) + 1) <= dim)
            source = self.once(operand(node), axis)
            return source and build.replay(node, source)
        if kind is aten.slice and (part := _slice_of_cat(build, node)):
            return self.once(part, dim)
        along_another = kind in (aten.slice, *JOINS) and arguments(node)["dim"] % len(extents) != dim
        if not (along_another or kind is aten.expand or _is_pointwise(node)):
            return None
        sources = {source: self.once(source, dim - len(extents) + value(source).ndim) for source in inputs(node)}
        if not all(sources.values()):
            return None
        if kind is aten.expand:
            return build(aten.expand.default, sources[operand(node)], _with_one(extents, dim))
        args, kwargs = map_arg((node.args, node.kwargs), lambda arg: arg if is_size(arg) else sources[arg])
        return build(node.target, *args, **kwargs)

    def _heads_side_by_side(self, matmul: Node) -> Node | None:
        """Rewrites a bmm of the same rows with a weight for each head as one matmul."""
        build, (groups, tokens, width) = self.build, shape(matmul)
        batch, heads = _unfolded(operand(matmul)) or (1, groups)
        rows, weight = (build.reshape(side, batch, heads, *shape(side)[1:]) for side in inputs(matmul))
        if not ((x := self.once(rows, 1)) and (w := self.once(weight, 0))):
            return None
        rank = shape(x)[3]
        w = build.reshape(build.permute(w, 0, 2, 1, 3), rank, heads * width)
        joined = build(aten.mm.default, build.reshape(x, batch * tokens, rank), w)
        joined = build.permute(build.reshape(joined, batch, tokens, heads, width), 0, 2, 1, 3)
        return build.reshape(joined, groups, tokens, width)

    def canonicalize(self, leaf: Node) -> Node | None:
        build = self.build
        if op(leaf) is aten.bmm and shape(leaf)[0] != 1 and not varies(operand(leaf, 1)):
            return self._heads_side_by_side(leaf)
        if op(leaf) in MATMULS and not varies(operand(leaf)) and math.prod(shape(leaf)[:-2]) == 1:
            return _weight_second(build, leaf)
        if not _is_pointwise(leaf):
            return None
        for dim, extent in enumerate(shape(leaf)):
            if extent != 1 and (once := self.once(leaf, dim)):
                return build(aten.expand.default, once, list(shape(leaf)))
        if scalar_factor(leaf) is not None and (path := Path.behind(leaf)).source is not operand(leaf):
            scaled = build(aten.mul.Tensor, path.source, path.factor)
            for step in path.steps:
                scaled = scaled if scalar_factor(step) is not None else build.replay(step, scaled)
            return scaled
        return None


def _leaves(node: Node) -> Iterator[Node]:
    """The nodes that compute `node`'s elements, looking through views, concatenations and casts."""
    if op(node) in MOVES or op(node) in JOINS or is_float_cast(node):
        for source in inputs(node):
            yield from _leaves(source)
    else:
        yield node


def _over_last_axis(build: Builder, softmax: Node) -> Node:
    dims = list(range(value(softmax).ndim))
    dim = operand(softmax, 1) % len(dims)
    if dim == dims[-1]:
        return softmax
    dims[dim], dims[-1] = dims[-1], dim
    with build.before(softmax):
        transposed = build(aten._softmax.default, build.permute(operand(softmax), *dims), -1, operand(softmax, 2))
        replace(softmax, build.permute(transposed, *dims))
    return transposed


def _with_one_head_axis(build: Builder, softmax: Node) -> Node:
    """Grouped-query attention may keep its KV heads and the heads of each on two axes."""
    extents = shape(softmax)
    dim = next((at for at in (1, 2) if len(extents) == 5 and isinstance(extents[at] * extents[at + 1], int)), 0)
    if not dim:
        return softmax
    with build.before(softmax):
        scores = build.reshape(operand(softmax), *extents[:dim], extents[dim] * extents[dim + 1], *extents[dim + 2 :])
        merged = build(softmax.target, scores, -1, operand(softmax, 2))
        replace(softmax, build.reshape(merged, *extents))
    return merged


def _canonicalize_around(build: Builder, softmax: Node) -> None:
    try:
        weighted, side = weighted_sum(softmax)
    except Refusal:
        distribute_values(softmax)
        prune(softmax.graph)
        weighted, side = weighted_sum(softmax)
    values = operand(weighted, 1 - side)
    # These include the queries. The matcher finds out later which operand is which.
    keys = [factor for term in split_scores(softmax).products for factor in inputs(term.path.source)]
    if value(softmax).ndim == 3 and (outer := _unfolded(values)) and math.prod(outer) == shape(softmax)[0]:
        with build.before(softmax):
            scores = build.reshape(operand(softmax), *outer, *shape(softmax)[1:])
            replace(softmax, build.reshape(build(softmax.target, scores, -1, operand(softmax, 2)), *shape(softmax)))
    for leaf in sorted({leaf for node in (values, *keys) for leaf in _leaves(Path.behind(node).source)}):
        with build.before(leaf):
            if varies(leaf) and (canonical := _Repeats(build).canonicalize(leaf)):
                replace(leaf, canonical)


def canonicalize_attention(graph: Graph, context: object = None) -> int:
    """Rewrites the ops around each attention softmax of a normalised graph, and returns their number."""
    recompose_softmax(graph)
    build, softmaxes = Builder(graph), list(attention_softmaxes(graph))
    for softmax in softmaxes:
        with suppress(Refusal):  # the matcher gives the reason
            _canonicalize_around(build, _with_one_head_axis(build, _over_last_axis(build, softmax)))
    prune(graph)
    return len(softmaxes)
