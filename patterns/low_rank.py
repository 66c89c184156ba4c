"""Recognises a weight to which low-rank updates are added, as an unmerged LoRA on a bare parameter is traced."""

import itertools
from dataclasses import dataclass

from torch.fx import Node

from mixpass.patterns.graph import MATMULS, aten, inputs, is_float_cast, op, operand, scalar_factor, shape, uncast


@dataclass(frozen=True)
class Update:
    """`scale * left @ right`. Each factor is a matrix, or a stack with one for each expert."""

    left: Node
    right: Node
    scale: float


def _update(node: Node) -> Update | None:
    scale = 1.0
    while is_float_cast(node) or scalar_factor(node) is not None:
        scale *= 1 if (factor := scalar_factor(node)) is None else factor
        node = operand(node)
    return Update(operand(node), operand(node, 1), scale) if op(node) in MATMULS else None


def match_low_rank(weight: Node) -> tuple[Node, list[Update]]:
    """The base weight, and the updates that are added to it to give `weight`, if there are any."""
    total = uncast(weight)
    if op(total) is aten.add and total.kwargs.get("alpha", 1) == 1:
        terms = [term for term in inputs(total) if shape(term) == shape(total)]
        for base, added in itertools.permutations(terms, 2):
            if update := _update(added):
                base, earlier = match_low_rank(base)
                return base, [*earlier, update]
    return weight, []
