"""Replaces matched attention with the stateless `latent_attention` op."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.builder import Builder, prune
from mixpass.compiler.context import Context
from mixpass.compiler.report import Report
from mixpass.patterns.attention import AttentionMatch, Column, Product, match_attention
from mixpass.patterns.evaluate import Path
from mixpass.patterns.graph import (
    MOVES,
    Refusal,
    aten,
    dynamic_dims,
    is_float_cast,
    numel,
    op,
    operand,
    scope,
    shape,
    value,
    varies,
)
from mixpass.patterns.latent import PROJECTIONS
from mixpass.patterns.scores import MaskTerm


def _scaled(build: Builder, node: Node, factor: float) -> Node:
    return node if factor == 1 else build(aten.mul.Tensor, node, factor)


def _transposed(build: Builder, node: Node) -> Node:
    *batch, rows, columns = range(value(node).ndim)
    return build.permute(node, *batch, columns, rows)


def _dtype_of_values(output: Product) -> torch.dtype:
    """The narrowest dtype that the values pass through. They may be made in fp32, and SDPA upcasts them again."""
    path, width = Path.behind(operand(output.node, 1 - output.swapped)), operator.attrgetter("itemsize")
    made = max((value(column.leaf).dtype for column in output.columns), key=width)
    return min([made, *(value(node).dtype for node in (path.source, *path.steps))], key=width)


class _Fusion:
    def __init__(self, build: Builder, match: AttentionMatch) -> None:
        self.build, self.match = build, match
        self.batch, self.heads, self.queries, self.keys = match.sizes
        self.dtype = value(match.latent).dtype if match.latent else _dtype_of_values(match.output)

    def _width(self, leaf: Node) -> int:
        return int(sympy.cancel(sympy.sympify(numel(leaf)) / (self.batch * self.keys)))

    def _per_key(self, leaf: Node) -> Node:
        return self.build.cast(self.build.reshape(leaf, self.batch, self.keys, self._width(leaf)), self.dtype)

    def shared(self, columns: Sequence[Column]) -> Node:
        """[batch, keys, columns]"""
        if not columns:
            return self.build.full([self.batch, self.keys, 0], 0, self.match.softmax, self.dtype)
        leaves, count = [column.leaf for column in columns], len(columns)
        if count > 2 and leaves[0] is not leaves[1] and leaves == leaves[:2] * (count // 2):
            # Interleaved rope. Joined column by column, it would cost a GPU a launch for each pair.
            halves = [
                self.build.reshape(self.shared(columns[at::2]), self.batch, self.keys, count // 2, 1) for at in (0, 1)
            ]
            return self.build.reshape(self.build.cat(halves, 3), self.batch, self.keys, count)
        runs = itertools.groupby(columns, key=lambda column: column.leaf)
        return self.build.cat(
            [self.build.take(self._per_key(leaf), 2, [c.index[0] for c in run]) for leaf, run in runs], 2
        )

    def _affine(self, node: Node) -> tuple[Node | None, Node | None]:
        """The matrix [rank, width] and the bias [1, width] that give `node` from the latent; None for I and 0."""
        build = self.build
        if node is self.match.latent:
            return None, None
        if op(node) in MOVES or is_float_cast(node):
            return self._affine(operand(node))
        if op(node) in PROJECTIONS:
            *added, source, weight = node.args
            assert isinstance(source, Node) and isinstance(weight, Node)
            weight = build.reshape(weight, *shape(weight)[-2:])
            matrix, bias = (
                part and build(aten.mm.default, build.cast(part, value(weight).dtype), weight)
                for part in self._affine(source)
            )
            return matrix or weight, self._sum(aten.add.Tensor, bias, self._row(added[0], node) if added else None)
        if op(node) in (aten.add, aten.sub):
            left, right = (self._affine(term) if varies(term) else (None, self._row(term, node)) for term in node.args)  # type: ignore[arg-type]
            target = op(node).Tensor
            return self._sum(target, left[0], right[0]), self._sum(target, left[1], right[1])
        source, factor = node.args if varies(operand(node)) else node.args[::-1]
        factor = self._row(factor, node) if isinstance(factor, Node) else factor
        matrix, bias = self._affine(source)  # type: ignore[arg-type]
        return build(op(node).Tensor, matrix or self._identity(), factor), bias and build(op(node).Tensor, bias, factor)

    def _identity(self) -> Node:
        assert self.match.latent is not None
        device = value(self.match.latent).device
        return self.build(aten.eye.default, self._width(self.match.latent), dtype=self.dtype, device=device)

    def _row(self, term: Any, like: Node) -> Node:
        width = shape(like)[-1]
        if not isinstance(term, Node):
            return self.build.full([1, width], term, like)
        return self.build(aten.expand.default, self.build.reshape(term, 1, numel(term)), [1, width])

    def _sum(self, target: Any, left: Node | None, right: Node | None) -> Node | None:
        if left is None or right is None:
            return left or (right and _scaled(self.build, right, -1 if target is aten.sub.Tensor else 1))
        return self.build(target, left, right)

    def _by_head(self, matrix: Node, columns: Sequence[Column]) -> Node:
        """[heads, columns, rank] of matrix [rank, width]: a view of the live weight when heads are its outer axis."""
        rank, width = shape(matrix)
        rows, stride = _transposed(self.build, matrix), width // self.heads
        if stride * self.heads == width and all(c.index == tuple(range(c.index[0], width, stride)) for c in columns):
            return self.build.take(self.build.reshape(rows, self.heads, stride, rank), 1, [c.index[0] for c in columns])
        index = [column.index[head] for head in range(self.heads) for column in columns]
        return self.build.reshape(self.build.take(rows, 0, index), self.heads, len(columns), rank)

    def up_projection(self, columns: Sequence[Column]) -> tuple[Node, Node | None]:
        """The weight [heads, columns, rank] and the bias [heads, columns]."""
        runs = [(self._affine(leaf), list(run)) for leaf, run in itertools.groupby(columns, key=lambda c: c.leaf)]
        weights, biases = [], []
        for (matrix, bias), run in runs:
            assert matrix is not None
            weights.append(self.build.cast(self._by_head(matrix, run), self.dtype))
            if any(bias for (_, bias), _ in runs):
                biases.append(self._by_head(bias or self.build.full([1, shape(matrix)[1]], 0, matrix), run))
        joined = self.build.reshape(self.build.cat(biases, 1), self.heads, len(columns)) if biases else None
        return self.build.cat(weights, 1), joined

    def _query(self, product: Product, scale: float) -> Node:
        path = Path.behind(product.row_operand)
        query = self.build.moved(path.source, path.steps)
        query = _transposed(self.build, query) if product.swapped else query
        query = self.build.reshape(query, *(self.match.sizes[axis] for axis in product.order), len(product.columns))
        query = self.build.permute(query, *(product.order.index(axis) for axis in (0, 2, 1)), 3)
        for site, side in product.gains:
            query = self.build(op(site).Tensor, query, self.build.reshape(operand(site, side)))
        return self.build.cast(_scaled(self.build, query, product.factor / scale), self.dtype)

    def _mask(self, term: MaskTerm) -> Node:
        build, mask = self.build, term.mask
        if term.fill is not None:
            hidden, kept = (build.full([], fill, term.site) for fill in (-math.inf, 0.0))
            mask = build(aten.where.self, mask, *((hidden, kept) if term.fill_where else (kept, hidden)))
        else:
            mask = _scaled(build, mask, term.factor)
        if any(op(step) in MOVES for step in term.steps):
            mask = build.moved(build(aten.expand.default, mask, list(shape(term.site))), term.steps)
        mask = build.reshape(mask, *(1, 1, 1, 1, *shape(mask))[-4:])
        return mask if self.match.heads_first else build.permute(mask, 0, 2, 1, 3)

    def emit(self) -> tuple[Node, Node | None]:
        build, match = self.build, self.match
        keys = [column for product in match.products for column in product.columns]
        values = match.output.columns
        if match.latent is None:
            main = [keys.index(column) for column in values]
            latent, key_up, value_up, key_bias, value_bias = self.shared(values), None, None, None, None
        else:
            main = [at for at, column in enumerate(keys) if not column.shared]
            latent = self._per_key(match.latent)
            key_up, key_bias = self.up_projection([keys[at] for at in main])
            value_up, value_bias = self.up_projection(values)
        # A key bias moves all of a row's scores alike and a value bias is weighted by 1, unless there is a sink.
        if match.sinks and (key_bias or value_bias):
            raise Refusal(match.softmax, "it has both attention sinks and a bias in its up-projection")
        rest = sorted(set(range(len(keys))) - set(main))
        scale = match.products[0].factor
        query = build.take(build.cat([self._query(product, scale) for product in match.products], 3), 3, main + rest)
        bias = None
        for term in match.masks:
            bias = self._sum(aten.add.Tensor, bias, self._mask(term))
        sinks = match.sinks and build.cast(build.reshape(match.sinks, self.heads), torch.float32)
        rope = self.shared([keys[at] for at in rest])
        return build(ops.latent_attention, query, latent, rope, key_up, value_up, sinks, float(scale), bias), value_bias

    def finish(self, out: Node, value_bias: Node | None) -> Node:
        """The op's result, laid out as the model's own matmul with the values."""
        build, match = self.build, self.match
        out = _scaled(build, build(aten.add.Tensor, out, value_bias) if value_bias else out, match.output.factor)
        out = build.permute(out, *((0, 2, 1)[axis] for axis in match.output.order), 3)
        *groups, height, width = shape(match.output.node)
        if match.output.swapped:
            out = _transposed(build, build.reshape(out, *groups, width, height))
        return build.cast(build.reshape(out, *groups, height, width), value(match.output.node).dtype)


def _skip_round_trip(build: Builder, upcast: Node) -> None:
    """SDPA's result is upcast, moved and downcast again. Inductor would make two transposed copies of that."""
    steps: list[Node] = []
    node = upcast
    while is_float_cast(upcast) and len(node.users) == 1:
        (node,), source = node.users, operand(upcast)
        if op(node) not in MOVES:
            if (
                is_float_cast(node)
                and value(node).dtype == value(source).dtype
                and value(upcast).dtype == torch.float32
            ):
                with build.before(node):
                    node.replace_all_uses_with(build.moved(source, steps))
            return
        steps.append(node)


def fuse_attention(build: Builder, match: AttentionMatch) -> Node:
    """Returns the op's node."""
    with build.before(match.output.node):
        fusion = _Fusion(build, match)
        fused, value_bias = fusion.emit()
        match.output.node.replace_all_uses_with(result := fusion.finish(fused, value_bias))
    fused.meta["scope"] = match.softmax.meta.get("scope")
    _skip_round_trip(build, result)
    return fused


def fuse_softmaxes(build: Builder, softmaxes: Iterable[Node], report: Report) -> list[Node]:
    """Fuses the attention around each softmax, or reports why it cannot. Returns the ops' nodes."""
    fused = []
    # All are matched first: a layer may read an earlier one's latent, and the matcher cannot see through the op.
    for softmax, match in [(softmax, match_attention(softmax)) for softmax in softmaxes]:
        try:
            if isinstance(match, Refusal):
                raise match
            fused.append(fuse_attention(build, match))
        except Refusal as refusal:
            report.refuse(scope(softmax), refusal.reason)
    return fused


def fuse_latent_attention(graph: Graph, context: Context) -> int:
    softmaxes = graph.find_nodes(op="call_function", target=aten._softmax.default)
    if not (over_tokens := [softmax for softmax in softmaxes if len(dynamic_dims(softmax)) > 1]):
        context.report.refuse("the model's forward", "it has no softmax attention over its tokens")
    fused = fuse_softmaxes(context.paging.build, over_tokens, context.report)
    prune(graph)
    return len(fused)
