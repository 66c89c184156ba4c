"""Proves that the graph holds for a single token too, where the model's Python asks whether it has one."""

from collections.abc import Hashable
from typing import Any

import sympy
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from mixpass import ops
from mixpass.compiler.context import Context
from mixpass.compiler.trace.capture import Capture
from mixpass.patterns.graph import arguments, varies

Masks = dict[int, Any]  # a node or None, by the number of its attention


def _input(node: Node, captured: Capture) -> Hashable:
    """A key for an input that is equal in both traces, though each numbers its weights and makes its constants."""
    kind, key = node.meta["source"]
    if kind != "weights":
        return kind, key
    weight = captured.weights[key]
    return (weight.dtype, repr(weight.tolist())) if isinstance(weight, Tensor) else weight


def _numbered(captured: Capture, known: dict[Hashable, int]) -> tuple[dict[Node, int], Masks]:
    """Equal numbers for nodes that compute the same, but for attention's masks. And each attention's mask."""
    numbers: dict[Node, int] = {}
    masks: Masks = {}
    for node in captured.graph.nodes:
        operands: Any = node.args, node.kwargs
        if node.target is ops.latent_attention:
            operands = arguments(node) | {"bias": None}
        described = repr(map_arg(operands, lambda source: f"%{numbers[source]}"))
        key = _input(node, captured) if node.op == "placeholder" else (node.target, described)
        numbers[node] = known.setdefault(key, len(known))
        if node.target is ops.latent_attention:
            masks[numbers[node]] = arguments(node)["bias"]
    return numbers, masks


def _differing_modules(usual: Capture, single: Capture) -> list[str]:
    known: dict[Hashable, int] = {}
    (numbers, masks), (single_numbers, single_masks) = _numbered(usual, known), _numbered(single, known)
    if numbers[usual.graph.output_node()] != single_numbers[single.graph.output_node()]:
        shared = set(numbers.values()) & set(single_numbers.values())
        return [node.meta.get("scope", "") for node, at in (numbers | single_numbers).items() if at not in shared]
    differing = []
    for at, mask in masks.items():
        # A causal mask hides nothing from one token, and may be left out. An indexer's keys are read again later.
        left_out = single_masks[at] is None and not varies(mask)
        if not left_out and numbers.get(mask) != single_numbers.get(single_masks[at]):
            differing.append((mask or single_masks[at]).meta.get("scope", ""))
    return differing


def check_one_token(graph: Graph, context: Context) -> int:
    """The model is traced again with those tests answered as for one token. Once fused, both graphs must be equal."""
    usual = context.captured
    if not usual.one_token_tests or not context.report.supported:
        return 0
    single = context.fused_for_one_token()
    if differing := [""] if single is None else _differing_modules(usual, single):
        near = (each for scope in differing for each in reversed(usual.one_token_tests) if each[1] == scope)
        test, path = next(near, usual.one_token_tests[0])
        condition = test.xreplace({usual.length: sympy.Symbol("length")})
        reason = f"it computes something else for one token than for more (it tests {condition})"
        context.report.refuse(path, reason)
    return len(usual.one_token_tests)
