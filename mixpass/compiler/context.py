"""What a pass may read and write besides the graph."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from torch.fx import Graph, Node

from mixpass.compiler.builder import add_input
from mixpass.compiler.paging import Paging
from mixpass.compiler.report import Report
from mixpass.compiler.trace.capture import Capture
from mixpass.hf.placement import Placement
from mixpass.hf.ranks import Ranks
from mixpass.hf.recurrent import RecurrentSite
from mixpass.ops.cache import CacheSpec
from mixpass.patterns.graph import value


@dataclass
class Context:
    captured: Capture
    backend: str
    placement: Placement
    ranks: Ranks
    report: Report
    # The model's branches for a single token, after the passes so far. None if those refuse it.
    fused_for_one_token: Callable[[], Capture | None] = field(default=lambda: None, kw_only=True)
    # Given a module's path, short lengths and a long one: the modules like it, if they only rebuild a table for that.
    growing_tables: Callable[[str, list[int], int], list[str]] = field(default=lambda *_: [], kw_only=True)
    # Given a block's size: the layers that do the same for whole blocks of tokens, but for padding.
    layers_that_only_pad: Callable[[int], list[str]] = field(default=lambda _: [], kw_only=True)
    # The passes fill these in for the program.
    collectives: tuple[str, ...] = ()
    takes_embeddings: bool = False
    caches: list[CacheSpec] = field(default_factory=list)
    recurrent: list[RecurrentSite] = field(default_factory=list)

    @cached_property
    def paging(self) -> Paging:
        return Paging(self.captured.graph, self.captured.length, self.backend)

    @property
    def input_ids(self) -> Node:
        return add_input(self.captured.graph, "input_ids", ("step", "input_ids"))

    @cached_property
    def positions(self) -> Node:
        return add_input(self.captured.graph, "positions", ("step", "positions"), value(self.input_ids)[0])


# A pass changes the graph in place, and returns its number of matches. To refuse the model, it raises `Refusal`.
Pass = Callable[[Graph, Context], int]
