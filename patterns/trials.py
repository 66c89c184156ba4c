"""Index arithmetic that is too tangled for a formula is run, on lengths beyond every number that it mentions."""

from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import sympy
import torch
from torch.fx import Node, map_arg

from mixpass.patterns.graph import Refusal, Size, ancestors, aten, is_size, op, shape, size, value

LONGEST_TRIAL = 20_000
Verdict = TypeVar("Verdict")


def ratio_of(extent: Size, length: sympy.Symbol) -> int | None:
    """`r` if `extent` is the number of groups of r tokens, a last partial one included."""
    if isinstance(extent, int) or extent.free_symbols != {length}:
        return None

    def at(tokens: int) -> int:
        return int(extent.xreplace({length: sympy.Integer(tokens)}))

    ratio = round(2**40 / max(1, at(2**40)))
    return ratio if ratio and all(at(n) == -(-n // ratio) for n in (2 * ratio - 1, 2 * ratio, 2 * ratio + 1)) else None


class Trials:
    """Caches the verdicts on index arithmetic, which identical layers repeat."""

    def __init__(self, length: sympy.Symbol) -> None:
        self.length = length
        self._verdicts: dict[Hashable, Any] = {}

    def verdict(
        self, result: Node, sources: Collection[Node], at_least: int, judge: Callable[[int], Verdict]
    ) -> Verdict:
        """What `judge` says of `result` as a function of `sources`, given a length from which to try."""
        nodes = sorted(ancestors([result], stop=sources.__contains__))
        numbers = {node: number for number, node in enumerate(nodes)}

        def describe(node: Node) -> Any:
            if node in sources or node.op != "call_function":
                return shape(node), value(node).dtype
            return node.target, map_arg((node.args, node.kwargs), lambda n: size(n) if is_size(n) else [numbers[n]])

        key = (repr(list(map(describe, nodes))), at_least)
        if key not in self._verdicts:
            shortest = max(at_least, _last_threshold([node for node in nodes if node not in sources]))
            if shortest > LONGEST_TRIAL:
                raise Refusal(result, f"its choice of keys could change at {shortest} tokens, too many to try")
            self._verdicts[key] = judge(shortest)
        return self._verdicts[key]


def _last_threshold(nodes: list[Node]) -> int:
    """The largest constant that these nodes may compare a position with, allowing for division into blocks."""
    units: dict[Node, float] = {}  # how many positions make 1 in the node's value
    last = 0.0
    for node in nodes:
        units[node] = max((units.get(source, 1) for source in node.all_input_nodes), default=1)
        numbers = [abs(number) for number in node.args if isinstance(number, int | float) and abs(number) < 2**31 - 1]
        if op(node) is aten.mul and numbers and numbers[0] > 1:
            units[node] = max(1, units[node] / numbers[0])
        if op(node) in (aten.div, aten.floor_divide) and numbers:
            units[node] *= numbers[0]
            last = max(last, units[node])
        elif (
            isinstance(value(node), torch.Tensor) and not value(node).is_floating_point() and op(node) is not aten.slice
        ):
            last = max([last, *(number * units[node] for number in numbers)])
    return int(last)
