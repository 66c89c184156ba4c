"""The caches and plans that a paged graph takes as inputs."""

from collections.abc import Hashable

import sympy
from torch.fx import Graph, Node

from mixpass.compiler.builder import Builder, add_input
from mixpass.ops.cache import CacheSpec
from mixpass.ops.plan import Kind
from mixpass.patterns.trials import Trials


def plan_names(number: int) -> tuple[str, str]:
    return f"plan_{number}_tensors", f"plan_{number}_counts"


def group_numbers_name(ratio: int) -> str:
    return f"groups_of_{ratio}"


class Paging:
    def __init__(self, graph: Graph, length: sympy.Symbol, backend: str) -> None:
        self.graph, self.length, self.backend = graph, length, backend
        self.build = Builder(graph, reuse=True)  # so that layers which read one latent ask for one cache
        self.trials = Trials(length)
        self.caches: dict[Hashable, CacheSpec] = {}
        self.kinds: list[Kind] = []
        self.selections: dict[Node, Node] = {}  # by their scores: a layer may reuse another's
        self.counters: list[Node] = []  # inputs that number the groups of each size
        self._excused: list[tuple[str, int]] = []

    def excuse(self, node: Node, below: int) -> None:
        """Lets this node's module branch on lengths below `below`, as a top-k or a grouping does."""
        self._excused.append((node.meta["scope"], below))

    def shortest(self, path: str) -> int:
        """The length from which this module must always take the same branch."""
        return max([2, *(below for scope, below in self._excused if f"{path}.".startswith(f"{scope}."))])

    def cache(self, content: Hashable, spec: CacheSpec) -> Node:
        self.caches.setdefault((content, spec), spec)
        number = list(self.caches).index((content, spec))
        return add_input(self.graph, f"cache_{number}", ("caches", number))

    def plan(self, kind: Kind) -> list[Node]:
        """Its tensors and its counts."""
        if kind not in self.kinds:
            self.kinds.append(kind)
        return [add_input(self.graph, name, ("step", name)) for name in plan_names(self.kinds.index(kind))]
