"""A normalised copy of a graph that belongs to torch.compile, on which to match and rewrite.

The original holds what normalising would destroy: clones that keep results apart, writes to inputs, strides that
callers see, and the tags of the backward pass. Only the nodes that a rewrite needs are carried back to it.
"""

import math
import operator
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from mixpass import torch_private
from mixpass.compiler.builder import Builder, mark_varying, replace
from mixpass.compiler.canonical import CANONICALIZE
from mixpass.compiler.canonical.normalize import is_plain_size
from mixpass.patterns.graph import (
    ancestors,
    arguments,
    aten,
    dynamic_dims,
    is_size,
    op,
    op_name,
    operand,
    shape,
    size,
    value,
)
from mixpass.torch_private import pytree

INHERITED = ("stack_trace", "nn_module_stack", "seq_nr", "partitioner_tag", "recompute", "ac_graph_id")


def _is_fused_attention(node: Node) -> bool:
    return op_name(node).startswith("_scaled_dot_product") and "backward" not in op_name(node)


def _decompose_attention(build: Builder, node: Node) -> Node:
    """Decomposes one of torch's fused attention ops into matmuls and a softmax."""
    named = arguments(node)
    query, key, values = named["query"], named["key"], named["value"]
    batch, heads, queries, width = shape(query)
    keys = shape(key)[2]

    def batched(x: Node) -> Node:
        rows, groups, *matrix = shape(x)
        if (rows, groups) != (batch, heads):
            x = build(
                aten.expand.default,
                build.reshape(x, rows, groups, 1, *matrix),
                [batch, groups, heads // groups, *matrix],
            )
        return build.reshape(x, batch * heads, *matrix)

    scores = build(aten.bmm.default, batched(query), build.permute(batched(key), 0, 2, 1))
    scale = width**-0.5 if named["scale"] is None else named["scale"]
    scores = build(aten.mul.Tensor, build.reshape(scores, batch, heads, queries, keys), scale)
    if (mask := named.get("attn_mask") or named.get("attn_bias")) is not None:
        scores = build(aten.add.Tensor, scores, mask)
    if named["is_causal"]:
        later = build(aten.triu.default, build.full([queries, keys], -math.inf, query), 1)
        scores = build(aten.add.Tensor, scores, later)
    weights = build.cast(build(aten._softmax.default, scores, -1, False), value(query).dtype)
    if named["dropout_p"]:
        weights = build(operator.getitem, build(aten.native_dropout.default, weights, named["dropout_p"], True), 0)
    out = build(aten.bmm.default, build.reshape(weights, batch * heads, queries, keys), batched(values))
    return build.reshape(out, batch, heads, queries, shape(values)[3])


class CanonicalCopy:
    """`graph` is the canonical copy. It outputs every tensor of the original, so that each can be matched up again."""

    def __init__(self, original: Graph) -> None:
        self.original, self.graph = original, Graph()
        self._symbols: set[sympy.Symbol] = set()
        self._inputs: dict[Node, Node] = {}
        copies: dict[Node, Node] = {}
        for node in original.nodes:
            if node.op != "output":
                copies[node] = self._copy(node, copies)
        self._tensors = [node for node in copies if isinstance(node.meta.get("val"), Tensor)]
        self.graph.output([copies[node] for node in self._tensors])
        self._mark_tokens()
        self._expand_fused_attention()
        for canonicalize in CANONICALIZE:
            canonicalize(self.graph)

    def _is_supported(self, node: Node) -> bool:
        """Whether the node is a functional op whose sizes follow from those of the graph's inputs."""
        if node.op != "call_function" or "val" not in node.meta:
            return False
        if is_size(node):
            return is_plain_size(node) and self._symbols.issuperset(free_symbols(value(node)))
        if op(node) is operator.getitem:
            return self._inputs.get(operand(node)) is None
        results = [result for result in pytree.tree_leaves(value(node)) if isinstance(result, Tensor)]
        known = all(self._symbols.issuperset(free_symbols(list(result.shape))) for result in results)
        is_op = isinstance(node.target, torch_private.OpOverload)
        return known and is_op and not torch_private.schema_of(node.target).is_mutable

    def _copy(self, node: Node, copies: dict[Node, Node]) -> Node:
        """Copies a node. One that the passes cannot handle becomes an input of the copy."""
        fake = node.meta.get("val")
        if node.op == "get_attr" and isinstance(fake, Tensor) and not fake.ndim:
            number = operator.attrgetter(str(node.target))(self.original.owning_module)
            settings: dict[str, Any] = {"dtype": fake.dtype, "device": fake.device}
            copy = self.graph.call_function(aten.full.default, ([], number.item()), settings)
        elif self._is_supported(node):
            copy = self.graph.node_copy(node, copies.__getitem__)
        else:
            last = next(reversed(self._inputs.values()), None)
            with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
                copy = self._inputs[node] = self.graph.placeholder(node.name)
            if node.op == "placeholder" and isinstance(size(fake), sympy.Symbol):
                self._symbols.add(size(fake))
        path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
        copy.meta = {"val": fake, "scope": path.partition("].")[2]}
        return copy

    def _mark_tokens(self) -> None:
        """Guesses which inputs are activations, not weights. A wrong guess can lose a match, but never make one."""
        linear = next((node for node in self.graph.nodes if op(node) in (aten.mm, aten.addmm)), None)
        first_read = ancestors([operand(linear, -2)], lambda node: op(node) is aten.embedding) if linear else set()
        for node, copy in self._inputs.items():
            fake = value(copy)
            copy.meta["varies"] = isinstance(fake, Tensor) and (
                node.op == "call_function"
                or not (fake.is_floating_point() or fake.is_complex())
                or fake.ndim > (1 if copy in first_read else 3)
                or bool(dynamic_dims(copy))
            )
        mark_varying(self.graph)

    def _expand_fused_attention(self) -> None:
        build = Builder(self.graph)
        for node in list(self.graph.nodes):
            if op(node) is operator.getitem and operand(node, 1) == 0 and _is_fused_attention(operand(node)):
                with build.before(node):
                    replace(node, _decompose_attention(build, operand(node)))

    def carry_back(self, added: Collection[Node]) -> None:
        """Replaces each tensor of the original that the copy now computes from one of the nodes `added`."""
        known = {copy: node for node, copy in self._inputs.items()}
        for node, copy in zip(self._tensors, operand(self.graph.output_node()), strict=True):
            if copy not in known:
                fresh = ancestors(
                    [copy], reads=lambda at: [source for source in at.all_input_nodes if source not in known]
                )
                known[copy] = node if fresh.isdisjoint(added) else _substitute(node, sorted(fresh), known)
        self.original.eliminate_dead_code()


def _substitute(old: Node, steps: list[Node], known: dict[Node, Node]) -> Node:
    """Replaces `old` with the result of `steps`, in `old`'s strides and decomposed as Inductor expects."""
    sources = list(dict.fromkeys(source for step in steps for source in step.all_input_nodes if source in known))
    strides = [stride if isinstance(stride, int) else stride.node.hint for stride in value(old).stride()]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])

    def compute(*operands: Any) -> Tensor:
        results = dict(zip(sources, operands, strict=True))
        for step in steps:
            args, kwargs = map_arg((step.args, step.kwargs), results.__getitem__)
            results[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        return results[steps[-1]].permute(order).contiguous().permute([order.index(dim) for dim in sorted(order)])

    examples = [value(known[source]) for source in sources]
    fake_mode: Any = torch_private.detect_fake_mode(examples)
    with fake_mode, torch.no_grad(), torch_private.enable_python_dispatcher():
        traced = make_fx(compute, torch_private.select_decomp_table())(*examples).graph
    traced.eliminate_dead_code()
    for node in traced.nodes:
        node.meta.update({key: old.meta[key] for key in INHERITED if key in old.meta})
    given = dict(zip(traced.find_nodes(op="placeholder"), map(known.__getitem__, sources), strict=True))
    with old.graph.inserting_before(old):
        new = old.graph.graph_copy(traced, given)
    assert isinstance(new, Node)
    old.replace_all_uses_with(new)
    return new
