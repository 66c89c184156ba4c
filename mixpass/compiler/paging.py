"""The caches and plans that a paged graph takes as inputs."""

from collections.abc import Hashable, Sequence

import sympy
from torch.fx import Graph, Node, map_arg

from mixpass.compiler.builder import Builder, add_input
from mixpass.ops.cache import CacheSpec
from mixpass.ops.plan import Kind
from mixpass.patterns.graph import ancestors
from mixpass.patterns.trials import Trials


def plan_names(number: int) -> tuple[str, str]:
    return f"plan_{number}_tensors", f"plan_{number}_counts"


def group_numbers_name(ratio: int) -> str:
    return f"groups_of_{ratio}"


class Paging:
    def __init__(self, graph: Graph, length: sympy.Symbol, backend: str) -> None:
        self.graph, self.length, self.backend = graph, length, backend
        self.build = Builder(graph, reuse=True)
        self.trials = Trials(length)
        self.caches: dict[Hashable, CacheSpec] = {}
        self.kinds: list[Kind] = []
        self.selections: dict[Node, Node] = {}  # by their top-k or sort: a layer may reuse another's
        self.counters: list[Node] = []  # inputs that number the groups of each size
        self._excused: list[tuple[str, int]] = []
        self._padded: list[tuple[str, int]] = []
        self._numbers: dict[Node, int] = {}
        self._known: dict[Hashable, int] = {}

    def excuse(self, node: Node, below: int) -> None:
        """Lets this node's module branch on lengths below `below`, as a top-k or a grouping does."""
        self._excused.append((node.meta["scope"], below))

    def excuse_padding(self, node: Node, size: int) -> None:
        """Lets this node's module ask whether the length is whole blocks of `size`, to pad it or to cut it back."""
        self._padded.append((node.meta["scope"], size))

    def blocks_asked_about(self, guard: sympy.Basic, path: str) -> list[int]:
        """The sizes that the guard may ask about: it names no larger number, and fails only for whole blocks."""
        largest = max((abs(number) for number in guard.atoms(sympy.Number)), default=0)
        sizes = {size for scope, size in self._padded if scope == path and size >= max(2, largest)}
        return [
            size
            for size in sorted(sizes)
            if all(guard.xreplace({self.length: sympy.Integer(at)}) for at in range(size, 4 * size) if at % size)
        ]

    def shortest(self, path: str) -> int:
        """The length from which this module must always take the same branch."""
        return max([2, *(below for scope, below in self._excused if f"{path}.".startswith(f"{scope}."))])

    def _number(self, result: Node) -> int:
        """Equal for nodes that compute the same. A layer that reads another's keys may first round them again."""
        for node in sorted(ancestors([result], self._numbers.__contains__, lambda each: each.all_input_nodes)):
            if node not in self._numbers:
                operands = repr(map_arg((node.args, node.kwargs), lambda source: f"%{self._numbers[source]}"))
                key = node if node.op == "placeholder" else (node.target, operands)
                self._numbers[node] = self._known.setdefault(key, len(self._known))
        return self._numbers[result]

    def cache(self, written: Sequence[Node | None], spec: CacheSpec) -> Node:
        content = tuple(self._number(node) for node in written if node)
        self.caches.setdefault((content, spec), spec)
        number = list(self.caches).index((content, spec))
        return add_input(self.graph, f"cache_{number}", ("caches", number))

    def plan(self, kind: Kind) -> list[Node]:
        """Its tensors and its counts."""
        if kind not in self.kinds:
            self.kinds.append(kind)
        return [add_input(self.graph, name, ("step", name)) for name in plan_names(self.kinds.index(kind))]
