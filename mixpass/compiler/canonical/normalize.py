"""Gives each operation one form, and makes the graph independent of strides, so that matchers stay small."""

import itertools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from mixpass.compiler.builder import SIZE_OPS, Builder, mark_varying, prune, replace
from mixpass.patterns.graph import arguments, aten, is_size, op, operand, shape, size, value
from mixpass.torch_private import schema_of

IDENTITIES = {aten.alias, aten.detach, aten.clone, aten.lift_fresh, aten.lift_fresh_copy}
RESHAPES = {aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze}
SPLITS = {aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unbind}
# The argument that holds the fill value, or the value itself.
FILLS: dict[Any, str | int] = {
    **dict.fromkeys([aten.empty, aten.new_empty, aten.empty_like, aten.zeros, aten.new_zeros, aten.zeros_like], 0),
    **dict.fromkeys([aten.ones, aten.new_ones, aten.ones_like], 1),
    **dict.fromkeys([aten.new_full, aten.full_like], "fill_value"),
    aten.zero: 0,
    aten.scalar_tensor: "s",
}


def _part_of_split(build: Builder, split: Node, index: int, like: Node) -> Node:
    source, dim = operand(split), arguments(split)["dim"]
    if op(split) is aten.unbind:
        return build(aten.select.int, source, dim, index, example=value(like))
    ends = [0, *itertools.accumulate(size(part.shape[dim]) for part in value(split))]
    if len(ends) == 2:
        return source
    return build(aten.slice.Tensor, source, dim, ends[index], ends[index + 1], example=value(like))


def _fills_by_mask(named: dict[str, Any]) -> bool:
    """Whether an `index_put` with these arguments is `x[mask] = number`."""
    first, *others = named["indices"]
    by_mask = not others and first is not None and value(first).dtype == torch.bool
    return by_mask and not named["accumulate"] and not value(named["values"]).ndim


def _canonicalize(build: Builder, node: Node) -> Node | None:
    kind, fake = op(node), value(node)
    if kind is operator.getitem:
        return _part_of_split(build, operand(node), operand(node, 1), node) if op(operand(node)) in SPLITS else None
    if not isinstance(fake, torch.Tensor):
        return None
    named = arguments(node) if schema_of(node.target) else {}
    source: Any = named.get("self")
    if kind in IDENTITIES:
        return source
    if kind in FILLS or (kind is aten.fill and not isinstance(named["value"], Node)):
        fill = FILLS.get(kind, "value")
        fill = named[fill] if isinstance(fill, str) else fill
        return build(aten.full.default, list(shape(node)), fill, dtype=fake.dtype, device=fake.device, example=fake)
    if kind in RESHAPES and fake.dtype == value(source).dtype:
        source = operand(source) if op(source) is aten.reshape else source
        if shape(source) == shape(node):
            return source
        return build(aten.reshape.default, source, list(shape(node)), example=fake)
    if kind in (aten.t, aten.transpose):
        dims, (first, second) = list(range(fake.ndim)), (named.get("dim0", 0), named.get("dim1", -1))
        dims[first], dims[second] = dims[second], dims[first]
        return build(aten.permute.default, source, dims, example=fake)
    if kind in (aten.expand, aten.slice) and shape(source) == shape(node):
        return source
    if kind is aten.slice_scatter and shape(named["src"]) == shape(node):
        return build.cast(named["src"], fake.dtype)
    if kind is aten._to_copy and value(source).device == fake.device and set(node.kwargs) != {"dtype"}:
        return build.cast(source, fake.dtype)
    if kind in (aten.copy, aten.fill) and value(written := operand(node, 1)).device == fake.device:
        written = build.cast(written, fake.dtype)
        return written if shape(written) == shape(node) else build(aten.expand.default, written, list(shape(node)))
    if kind is aten.index_put and _fills_by_mask(named):
        (mask,) = named["indices"]
        mask = build.reshape(mask, *shape(mask), *[1] * (fake.ndim - value(mask).ndim))
        return build(aten.where.self, mask, build.cast(named["values"], fake.dtype), source, example=fake)
    if kind is torch.ops.prims.convert_element_type:
        return build.cast(operand(node), fake.dtype)
    if kind is aten.repeat:
        repeated = zip(reversed(shape(source)), reversed(named["repeats"]), strict=False)
        if all(1 in pair for pair in repeated):
            return build(aten.expand.default, source, list(shape(node)), example=fake)
    if kind is aten._safe_softmax:  # it differs only on rows with every key hidden, which the fused ops also zero
        return build(aten._softmax.default, build.cast(source, fake.dtype), named["dim"], False, example=fake)
    if kind is aten.stack:
        dim = named["dim"] % fake.ndim
        extents = [1 if axis == dim else extent for axis, extent in enumerate(shape(node))]
        return build.cat([build.reshape(part, *extents) for part in named["tensors"]], dim)
    if kind is aten.baddbmm:
        scaled = build(aten.mul.Tensor, build(aten.bmm.default, named["batch1"], named["batch2"]), named["alpha"])
        return build(aten.add.Tensor, scaled, source, alpha=named["beta"]) if named["beta"] else scaled
    return None


def is_plain_size(node: Node) -> bool:
    if not isinstance(node.meta.get("val"), torch.SymInt | int):
        return False
    extent = size(node)
    parts: Any = [] if isinstance(extent, int) else extent.find(lambda part: not part.is_Atom)
    return all(type(part).__name__ in SIZE_OPS for part in parts)


def _replace_size(old: Node, new: Node | int) -> None:
    for user in list(old.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda arg: new if arg is old else arg)


def normalize(graph: Graph, context: object = None) -> int:
    mark_varying(graph)
    build, matches = Builder(graph), 0
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        if is_plain_size(node):
            _replace_size(node, build.size(size(node)))
        elif not is_size(node):
            with build.before(node):
                canonical = _canonicalize(build, node)
            if canonical is not None:
                replace(node, canonical)
                matches += 1
    prune(graph)
    mark_varying(graph)
    return matches
