"""Replaces matched attention with the stateless `latent_attention` op."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.builder import Builder, prune
from mixpass.compiler.context import Context
from mixpass.compiler.report import Report
from mixpass.patterns.attention import AttentionMatch, Product, match_attention
from mixpass.patterns.cached import Row, part_of
from mixpass.patterns.columns import Column, Entry, Leaf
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
    made = max((value(column.leaves[0].node).dtype for column in output.columns), key=width)
    return min([made, *(value(node).dtype for node in (path.source, *path.steps))], key=width)


Basis = Mapping[Node, Node | None]  # the matrix [rank, width] that gives each of these from the latent; None for I


class _Fusion:
    def __init__(self, build: Builder, match: AttentionMatch) -> None:
        self.build, self.match = build, match
        self.batch, self.heads, self.queries, self.keys = match.sizes
        self.rows, inputs = match.cached.rows, match.cached.rows[0].inputs
        self.dtype = value(next(iter(inputs))[0]).dtype if inputs else _dtype_of_values(match.output)

    def _from_leaf(self, leaf: Leaf, index: Sequence[Sequence[int]]) -> Node:
        """[batch, keys, rows, columns] of a leaf's numbers `index` [rows, columns]"""
        build, node, outer = self.build, leaf.node, (self.batch, self.keys)
        if leaf.inner != leaf.width:
            node = build.reshape(node, self.batch, leaf.width // leaf.inner, self.keys, leaf.inner)
            node = build.permute(node, 0, 2, 1, 3)
        node, first = build.cast(build.reshape(node, *outer, leaf.width), self.dtype), index[0]
        stride = index[1][0] - first[0] if len(index) > 1 else leaf.width
        start = min(*first, leaf.width - stride * len(index))
        evenly = all(
            at == base + row * stride for row, own in enumerate(index) for at, base in zip(own, first, strict=True)
        )
        if evenly and start >= 0 and max(first) < start + stride:  # The same few slices serve all rows.
            node = build.reshape(
                build.take(node, 2, range(start, start + stride * len(index))), *outer, len(index), stride
            )
            return build.take(node, 3, [at - start for at in first])
        return build.reshape(build.take(node, 2, [at for own in index for at in own]), *outer, len(index), len(first))

    def _gathered(self, rows: Sequence[Sequence[Entry]]) -> Node:
        """[batch, keys, rows, columns]"""
        build, outer = self.build, (self.batch, self.keys, len(rows))
        leaves, count = [entry.leaf for entry in rows[0]], len(rows[0])
        if not count:
            return build.full([*outer, 0], 0, self.match.softmax, self.dtype)
        if any([entry.leaf for entry in row] != leaves for row in rows):
            return build.cat([self._gathered([row]) for row in rows], 2)
        if count > 2 and leaves[0] is not leaves[1] and leaves == leaves[:2] * (count // 2):
            # Interleaved rope. Joined column by column, it would cost a GPU a launch for each pair.
            halves = [
                build.reshape(self._gathered([row[at::2] for row in rows]), *outer, count // 2, 1) for at in (0, 1)
            ]
            return build.reshape(build.cat(halves, 4), *outer, count)
        runs = ((leaf, list(run)) for leaf, run in itertools.groupby(range(count), key=leaves.__getitem__))
        return build.cat([self._from_leaf(leaf, [[row[at].at for at in run] for row in rows]) for leaf, run in runs], 3)

    def cached(self, rows: Sequence[Sequence[Entry]]) -> Node:
        """As the op takes it: with no axis for a single row."""
        node = self._gathered(rows)
        return node if len(rows) > 1 else self.build.reshape(node, self.batch, self.keys, len(rows[0]))

    def _affine(self, node: Node, basis: Basis) -> tuple[Node | None, Node | None]:
        """The matrix [rank, width] and the bias [1, width] that give `node` from the latent; None for I and 0."""
        build = self.build
        if node in basis:
            return basis[node], None
        if op(node) in MOVES or is_float_cast(node):
            return self._affine(operand(node), basis)
        if op(node) in PROJECTIONS:
            *added, source, weight = node.args
            assert isinstance(source, Node) and isinstance(weight, Node)
            weight = build.reshape(weight, *shape(weight)[-2:])
            matrix, bias = (part and self._times(part, weight) for part in self._affine(source, basis))
            return matrix or weight, self._sum(aten.add.Tensor, bias, self._row(added[0], node) if added else None)
        if op(node) in (aten.add, aten.sub):
            terms: Any = node.args
            left, right = (self._term(x, basis) if varies(x) else (None, self._row(x, node)) for x in terms)
            target = op(node).Tensor
            return self._sum(target, left[0], right[0]), self._sum(target, left[1], right[1])
        source, factor = node.args if varies(operand(node)) else node.args[::-1]
        factor = self._row(factor, node) if isinstance(factor, Node) else factor
        matrix, bias = self._term(source, basis)  # type: ignore[arg-type]
        return build(op(node).Tensor, matrix, factor), bias and build(op(node).Tensor, bias, factor)

    def _term(self, node: Node, basis: Basis) -> tuple[Node, Node | None]:
        """As `_affine`, with I written out: in a sum, None stands for 0."""
        matrix, bias = self._affine(node, basis)
        return matrix or self._identity(), bias

    def _times(self, matrix: Node, weight: Node) -> Node:
        return self.build(aten.mm.default, self.build.cast(matrix, value(weight).dtype), weight)

    def _identity(self) -> Node:
        device = value(self.match.softmax).device
        return self.build(aten.eye.default, len(self.rows[0].latent), dtype=self.dtype, device=device)

    def _row(self, term: Any, like: Node) -> Node:
        width = shape(like)[-1]
        if not isinstance(term, Node):
            return self.build.full([1, width], term, like)
        return self.build(aten.expand.default, self.build.reshape(term, 1, numel(term)), [1, width])

    def _sum(self, target: Any, left: Node | None, right: Node | None) -> Node | None:
        if left is None or right is None:
            return left or (right and _scaled(self.build, right, -1 if target is aten.sub.Tensor else 1))
        return self.build(target, left, right)

    def _projection(self, row: Row, leaf: Leaf, part: int) -> tuple[Node, Node | None]:
        """The matrix and the bias that give a part of a leaf from the row's latent."""
        places = {entry: at for at, entry in enumerate(row.latent)}
        basis = {
            node: None if own == row.latent else self.build.take(self._identity(), 1, [places[each] for each in own])
            for (node, number), own in row.inputs.items()
            if number == part
        }
        if leaf.inner != leaf.width:
            weight, picked = self.build(aten.select.int, operand(leaf.node, 1), 0, part), basis[operand(leaf.node)]
            return self._times(picked, weight) if picked else weight, None
        matrix, bias = self._affine(leaf.node, basis)
        assert matrix is not None
        return matrix, bias

    def _by_head(self, matrix: Node, columns: Sequence[tuple[int, ...]]) -> Node:
        """[heads, columns, rank] of matrix [rank, width]: a view of the live weight when heads are its outer axis."""
        (rank, width), heads = shape(matrix), len(columns[0])
        rows, stride = _transposed(self.build, matrix), width // heads
        if stride * heads == width and all(index == tuple(range(index[0], width, stride)) for index in columns):
            return self.build.take(self.build.reshape(rows, heads, stride, rank), 1, [index[0] for index in columns])
        flat = [index[head] for head in range(heads) for index in columns]
        return self.build.reshape(self.build.take(rows, 0, flat), heads, len(columns), rank)

    def up_projection(self, columns: Sequence[Column]) -> tuple[Node, Node | None]:
        """The weight [heads, columns, rank] and the bias [heads, columns]. Each block of it has one source."""
        build, blocks = self.build, []
        by_head = list(
            zip(*(zip(c.leaves, map(part_of, c.leaves, c.index), strict=True) for c in columns), strict=True)
        )
        for row in self.rows:
            for sources, own in itertools.groupby(row.heads, key=by_head.__getitem__):
                heads, runs = list(own), []
                for (leaf, part), run in itertools.groupby(range(len(columns)), key=sources.__getitem__):
                    index = [tuple(columns[at].index[head] % leaf.inner for head in heads) for at in run]
                    runs.append((*self._projection(row, leaf, part), index))
                blocks.append(runs)

        def joined(pick: Callable[[Node, Node | None], Node]) -> Node:
            parts = ([self._by_head(pick(matrix, bias), index) for matrix, bias, index in runs] for runs in blocks)
            return build.cat([build.cat([build.cast(part, self.dtype) for part in runs], 1) for runs in parts], 0)

        weight = joined(lambda matrix, _: matrix)
        if not any(bias for runs in blocks for _, bias, _ in runs):
            return weight, None
        biases = joined(lambda matrix, bias: bias or build.full([1, shape(matrix)[1]], 0, matrix))
        return weight, build.reshape(biases, self.heads, len(columns))

    def _query(self, product: Product, scale: float) -> Node:
        path = Path.behind(product.row_operand)
        query = self.build.moved(path.source, path.steps)
        query = _transposed(self.build, query) if product.swapped else query
        (axes, run), width = product.order, len(product.columns)
        sizes = self.batch, self.heads // run, self.queries, run
        query = self.build.reshape(query, *(sizes[axis] for axis in axes), width)
        query = self.build.permute(query, *(axes.index(axis) for axis in (0, 2, 1, 3)), 4)
        query = self.build.reshape(query, self.batch, self.queries, self.heads, width)
        for site, side in product.gains:
            query = self.build(op(site).Tensor, query, self._by_query(operand(site, side)))
        return self.build.cast(_scaled(self.build, query, product.factor / scale), self.dtype)

    def _by_query(self, gain: Node) -> Node:
        """What broadcasts against the scores, laid out for queries [batch, queries, heads, width]."""
        gain = self.build.reshape(gain, *(1, 1, 1, 1, *shape(gain))[-4:])
        return self.build.permute(gain, 0, 2, 1, 3) if self.match.heads_first else gain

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
        main, key_up, value_up, value_bias = list(match.cached.scored), None, None, None
        latent = self.cached([row.latent for row in self.rows])
        if self.rows[0].inputs:  # A key bias moves all of a row's scores alike, and so is dropped.
            key_up, _ = self.up_projection([keys[at] for at in main])
            value_up, value_bias = self.up_projection(match.output.columns)
        rest = sorted(set(range(len(keys))) - set(main))
        scale = match.products[0].factor
        query = build.take(build.cat([self._query(product, scale) for product in match.products], 3), 3, main + rest)
        bias = None
        for term in match.masks:
            bias = self._sum(aten.add.Tensor, bias, self._mask(term))
        sinks = match.sinks and build.cast(build.reshape(match.sinks, self.heads), torch.float32)
        operands = query, latent, self.cached([row.rope for row in self.rows]), key_up, value_up, sinks
        return build(ops.latent_attention, *operands, float(scale), bias, float(match.softcap)), value_bias

    def finish(self, out: Node, value_bias: Node | None) -> Node:
        """The op's result, laid out as the model's own matmul with the values."""
        build, match = self.build, self.match
        out = _scaled(build, build(aten.add.Tensor, out, value_bias) if value_bias else out, match.output.factor)
        axes, run = match.output.order
        out = build.reshape(out, self.batch, self.queries, self.heads // run, run, len(match.output.columns))
        out = build.permute(out, *((0, 2, 1, 3)[axis] for axis in axes), 4)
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
    fused.meta.update(scope=match.softmax.meta.get("scope"), unabsorbed=match.cached.unabsorbed)
    _skip_round_trip(build, result)
    return fused


def fuse_softmaxes(build: Builder, softmaxes: Iterable[Node], report: Report, any_kind: bool = False) -> list[Node]:
    """Fuses the attention around each softmax, or reports why it cannot. Returns the ops' nodes."""
    fused = []
    # All are matched first: a layer may read an earlier one's latent, and the matcher cannot see through the op.
    for softmax, match in [(softmax, match_attention(softmax, any_kind)) for softmax in softmaxes]:
        try:
            if isinstance(match, Refusal):
                raise match
            fused.append(fuse_attention(build, match))
        except Refusal as refusal:
            # The line to show is the one that was refused, if that is the layer's own.
            at = refusal.scope if refusal.scope == scope(softmax) else scope(softmax)
            report.refuse(at, refusal.reason, refusal.advice)
    return fused


def fuse_latent_attention(graph: Graph, context: Context) -> int:
    softmaxes = graph.find_nodes(op="call_function", target=aten._softmax.default)
    if not (over_tokens := [softmax for softmax in softmaxes if len(dynamic_dims(softmax)) > 1]):
        context.report.refuse("the model's forward", "it has no softmax attention over its tokens")
    fused = fuse_softmaxes(context.paging.build, over_tokens, context.report, any_kind=True)
    prune(graph)
    return len(fused)
