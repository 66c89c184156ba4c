"""The passes, in order."""

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from mixpass.compiler import markers
from mixpass.compiler.builder import add_input, prune
from mixpass.compiler.canonical.canonicalize_attention import respell_attention
from mixpass.compiler.canonical.lower_complex import lower_complex
from mixpass.compiler.canonical.normalize import normalize
from mixpass.compiler.lowering.partition import Partition, partition, runs_between_pieces
from mixpass.compiler.lowering.place import place
from mixpass.compiler.paging import Paging
from mixpass.compiler.passes.fuse_attention import fuse_attention
from mixpass.compiler.passes.fuse_linears import fuse_linears
from mixpass.compiler.passes.page_attention import page_attention
from mixpass.compiler.passes.page_groups import page_groups
from mixpass.compiler.passes.positions import feed_positions
from mixpass.compiler.passes.route_linears import route_linears
from mixpass.compiler.passes.skip_idle_rows import skip_idle_rows
from mixpass.compiler.passes.trim_logits import admit_embeddings, trim_logits
from mixpass.compiler.report import Finding, Report
from mixpass.compiler.trace.capture import Capture, CaptureError, capture
from mixpass.compiler.trace.collectives import check_collectives
from mixpass.compiler.trace.host_calls import HostCall, bind_host_calls
from mixpass.hf.placement import placement_of
from mixpass.hf.ranks import ranks_of
from mixpass.hf.recurrent import RecurrentCall
from mixpass.ops.cache import CacheSpec
from mixpass.ops.plan import Kind
from mixpass.patterns.attention import match_attention
from mixpass.patterns.graph import Refusal, aten, dynamic_dims, operand, value
from mixpass.patterns.guards import first_excluded_length
from mixpass.patterns.tokenwise import prove_tokenwise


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

    @property
    def rewindable(self) -> bool:
        """Whether the pages are all that a request leaves behind."""
        recurrent = any(isinstance(call, RecurrentCall) for call in self.calls)
        return not recurrent and not any(cache.space.window for cache in self.caches)


def _rewrite_attention(graph: Graph, paging: Paging, report: Report) -> None:
    softmaxes = graph.find_nodes(op="call_function", target=aten._softmax.default)
    matches = {softmax: match_attention(softmax) for softmax in softmaxes if len(dynamic_dims(softmax)) > 1}
    for softmax, match in matches.items():
        try:
            if isinstance(match, Refusal):
                raise match
            kind = page_attention(fuse_attention(paging.build, match), paging)
            report.findings.append(Finding(softmax.meta["scope"], kind))
        except Refusal as refusal:
            report.refuse(softmax.meta["scope"], refusal.reason)
    if not report.findings:
        report.refuse("the model's forward", "it has no softmax attention over its tokens")
    prune(graph)


def _report_recurrent(captured: Capture, report: Report) -> None:
    for node in captured.graph.find_nodes(op="call_function", target=markers.opaque):
        if isinstance(captured.calls[operand(node, 2)], RecurrentCall):
            report.findings.append(Finding(node.meta["scope"]))


def _check_guards(captured: Capture, paging: Paging, report: Report) -> None:
    for guard, path in captured.guards:
        length = first_excluded_length(guard, captured.length, paging.shortest(path), captured.longest)
        if length is not None:
            condition = guard.xreplace({captured.length: sympy.Symbol("length")})
            reason = f"it takes another branch at {length} tokens than at {captured.longest} (it tests {condition})"
            return report.refuse(path or "the model's forward", reason)


def _has_contract(node: Node) -> bool:
    return runs_between_pieces(node) or node.target is markers.mark


@torch.inference_mode(False)
def rewrite(model: Any, backend: str) -> tuple[Report, Program | None]:
    """The program is None if the report holds a refusal."""
    report, placement, ranks = Report(), placement_of(model), ranks_of(model)
    try:
        captured = capture(model, placement)
    except CaptureError as refused:
        report.refuse(*refused.args)
        return report, None
    graph = captured.graph
    input_ids = add_input(graph, "input_ids", ("step", "input_ids"))
    normalize(graph)
    lower_complex(graph)
    respell_attention(graph)
    paging = Paging(graph, captured.length, backend)
    page_groups(paging)
    _rewrite_attention(graph, paging, report)
    if report.supported:
        positions = add_input(graph, "positions", ("step", "positions"), value(input_ids)[0])
        feed_positions(graph, [positions, *paging.counters])
        _report_recurrent(captured, report)
        try:
            bind_host_calls(graph, captured.length)
            prove_tokenwise(graph, _has_contract)
            collectives = check_collectives(graph, ranks.members)
            _check_guards(captured, paging, report)
        except Refusal as refusal:
            report.refuse(refusal.scope, refusal.reason)
    if not report.supported:
        return report, None
    logits = value(graph.output_node().all_input_nodes[0])
    route_linears(graph, backend, report)
    if not report.supported:
        return report, None
    if collectives:
        skip_idle_rows(graph)
    fuse_linears(graph)
    takes_embeddings = admit_embeddings(graph, input_ids)
    trim_logits(graph, captured.length, runs_between_pieces)
    caches = place(graph, placement, captured.weights, list(paging.caches.values()))
    parts = partition(graph, positions)
    return report, Program(
        parts,
        captured.weights,
        captured.calls,
        paging.kinds,
        caches,
        logits.shape[-1],
        logits.dtype,
        takes_embeddings,
        collectives,
    )
