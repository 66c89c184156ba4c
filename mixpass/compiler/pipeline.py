"""The passes, in order."""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from mixpass.compiler import advice
from mixpass.compiler.builder import mark_varying, prune
from mixpass.compiler.canonical import CANONICALIZE
from mixpass.compiler.context import Context, Pass
from mixpass.compiler.lowering.partition import Partition, partition
from mixpass.compiler.lowering.place import place
from mixpass.compiler.passes.batch_invariant import make_batch_invariant
from mixpass.compiler.passes.bind_host_calls import bind_host_calls
from mixpass.compiler.passes.export_routing import Router, export_routing
from mixpass.compiler.passes.fuse_attention import fuse_latent_attention
from mixpass.compiler.passes.fuse_experts import fuse_experts
from mixpass.compiler.passes.fuse_linears import fuse_linears
from mixpass.compiler.passes.fuse_router import fuse_router
from mixpass.compiler.passes.low_rank import hoist_merged_weights, split_low_rank
from mixpass.compiler.passes.one_token import check_one_token
from mixpass.compiler.passes.page_attention import page_attention
from mixpass.compiler.passes.page_groups import page_groups
from mixpass.compiler.passes.positions import feed_positions
from mixpass.compiler.passes.prove import check_collectives, check_guards, check_tokenwise
from mixpass.compiler.passes.route_linears import route_linears
from mixpass.compiler.passes.trim_logits import admit_embeddings, trim_logits
from mixpass.compiler.report import PassRecord, Report, graph_text
from mixpass.compiler.trace.capture import Capture, CaptureError, capture, layers_that_only_pad
from mixpass.compiler.trace.host_calls import HostCall
from mixpass.compiler.trace.trial import TrialFailed
from mixpass.compiler.trace.untraced import Untraced, growing_tables, leave_untraced
from mixpass.errors import ConfigError
from mixpass.hf.placement import placement_of
from mixpass.hf.ranks import ranks_of
from mixpass.hf.recurrent import RecurrentSite
from mixpass.ops.cache import CacheSpec
from mixpass.ops.plan import AttentionKind, Kind
from mixpass.patterns.graph import Refusal, Scope, line_of, operand, value
from mixpass.patterns.tokenwise import Unproved

# They follow CANONICALIZE and then the user's own passes, which the proofs and the probe therefore cover.
REWRITES: tuple[Pass, ...] = (
    page_groups,
    fuse_latent_attention,
    check_one_token,
    page_attention,
    feed_positions,
    bind_host_calls,
    check_tokenwise,
    check_collectives,
    check_guards,
    split_low_rank,
    fuse_experts,
    fuse_router,
    route_linears,
    fuse_linears,
    hoist_merged_weights,
    make_batch_invariant,
    admit_embeddings,
    trim_logits,
    export_routing,
    place,
)


@dataclass(frozen=True)
class Program:
    """A model as code for packed steps. It holds no weight of the model, only their paths."""

    partition: Partition
    weights: list[str | Tensor]
    calls: list[HostCall]
    kinds: list[Kind]
    caches: list[CacheSpec]
    vocab_size: int
    logits_dtype: torch.dtype
    takes_embeddings: bool
    collectives: tuple[str, ...] = ()
    recurrent: Sequence[RecurrentSite] = ()
    routers: Sequence[Router] = ()  # one for each result after the logits and the hidden states
    untraced: Mapping[str, Untraced] = field(default_factory=dict)  # by path, the modules that run in Python

    @property
    def counts_places(self) -> bool:
        """Whether a token that is masked out would still change the others, by taking up a place between them."""
        placed = any(isinstance(kind, AttentionKind) and kind.counts_places for kind in self.kinds)
        return placed or not self.rewindable or any(cache.space.ratio > 1 for cache in self.caches)

    @property
    def rewindable(self) -> bool:
        """Whether all of a request's state is in its pages, so that sharing a prefix takes no snapshot."""
        return not self.recurrent and not any(cache.space.window for cache in self.caches)


def _name(rewrite: Pass) -> str:
    return getattr(rewrite, "__name__", type(rewrite).__name__)


def _run(rewrite: Pass, graph: Graph, context: Context) -> int:
    """Raises Unproved, since another trace may do without the module. It reports any other refusal."""
    try:
        matches = rewrite(graph, context)
    except Unproved:
        raise
    except Refusal as refusal:
        context.report.refuse(refusal.scope, refusal.reason, refusal.advice)
        return 0
    if rewrite not in (*CANONICALIZE, *REWRITES):
        if not isinstance(matches, int):
            raise ConfigError(f"the pass {_name(rewrite)} must return its number of matches, not {matches!r}")
        prune(graph)
        mark_varying(graph)
    return matches


@torch.inference_mode(False)
def rewrite(
    model: Any, backend: str, custom_passes: Sequence[Pass] = (), record_passes: bool = False
) -> tuple[Report, Program | None]:
    """The program is None if the report holds a refusal. Each module that is left untraced takes another trace."""
    untraced: dict[str, Untraced] = {}
    while True:
        report = Report()
        try:
            program = _rewrite(model, backend, custom_passes, record_passes, untraced, report)
        except CaptureError as error:
            scope, reason, hint = error.scope, error.reason, error.advice
            refused = f"it cannot be captured as a graph: {reason}"
        except Unproved as error:
            scope, reason, hint = error.node.meta.get("scope", ""), error.reason, ""
            refused = reason
        else:
            for path, each in untraced.items():
                report.leave_untraced(path, each.scope, each.reason, advice.TO_FUSE)
            return report, program
        try:
            if ranks_of(model):
                raise TrialFailed("the model is sharded", advice.TO_FUSE)
            untraced = leave_untraced(model, untraced, Scope(scope, line_of(scope)), reason)
        except TrialFailed as failure:
            if not refused.endswith(failure.reason):
                here = line_of(scope)
                elsewhere = here and failure.line and here != failure.line
                refused += f" (line {here.lineno})" if here and elsewhere else ""
                refused += f". Nor can it run untraced: {failure.reason}"
            report.refuse(Scope(scope, failure.line or line_of(scope)), refused, f"{hint} {failure.advice}".strip())
            report.complete_refusals(model, "")
            return report, None


def _rewrite(
    model: Any,
    backend: str,
    custom_passes: Sequence[Pass],
    record_passes: bool,
    untraced: Mapping[str, Untraced],
    report: Report,
) -> Program | None:
    placement, ranks, start = placement_of(model), ranks_of(model), time.perf_counter()

    def record(name: str, matches: int, *graphs: Graph) -> None:
        nonlocal start
        if record_passes:
            seconds, nodes = time.perf_counter() - start, sum(len(graph.nodes) for graph in graphs)
            report.passes.append(PassRecord(name, matches, seconds, nodes, "\n\n".join(map(graph_text, graphs))))
            start = time.perf_counter()

    passes = (*CANONICALIZE, *custom_passes, *REWRITES)

    def fused_for_one_token() -> Capture | None:
        try:
            single = Context(
                capture(model, placement, untraced, as_one_token=True), backend, placement, ranks, Report()
            )
        except CaptureError:
            return None
        for each in passes[: passes.index(check_one_token)]:
            _run(each, single.captured.graph, single)
            if not single.report.supported:
                return None
        return single.captured

    captured = capture(model, placement, untraced)
    graph = captured.graph
    context = Context(captured, backend, placement, ranks, report, fused_for_one_token=fused_for_one_token)
    context.growing_tables = functools.partial(growing_tables, model)
    context.layers_that_only_pad = functools.cache(
        functools.partial(layers_that_only_pad, model, placement, untraced, captured)
    )
    record("trace", captured.copied_layers, graph)
    for each in passes:
        record(_name(each), _run(each, graph, context), graph)
        report.complete_refusals(model, advice.BY_PASS.get(_name(each), ""))
        # The attention that was fused is paged in any case, so that the report has a verdict for every layer.
        if not report.supported and each not in (fuse_latent_attention, check_one_token):
            return None
    parts, logits = partition(graph, context.positions), value(operand(graph.output_node())[0])
    record("partition", len(parts.subgraphs), parts.main.graph, *(each.module.graph for each in parts.subgraphs))
    return Program(
        parts,
        captured.weights,
        captured.calls,
        context.paging.kinds,
        context.caches,
        logits.shape[-1],
        logits.dtype,
        context.takes_embeddings,
        context.collectives,
        context.recurrent,
        graph.output_node().meta["routers"],
        untraced,
    )
