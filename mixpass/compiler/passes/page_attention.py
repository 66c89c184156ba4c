"""Turns each stateless attention op into the boundary-split op: its cache and the step's plan become graph inputs."""

import math
from dataclasses import replace

from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.builder import prune
from mixpass.compiler.context import Context
from mixpass.compiler.paging import Paging
from mixpass.compiler.passes.page_indexer import page_indexer
from mixpass.compiler.report import Finding
from mixpass.ops.addressing import Space
from mixpass.ops.cache import CacheSpec
from mixpass.ops.plan import AttentionKind
from mixpass.patterns.graph import Refusal, Size, arguments, aten, op, operand, scope, shape, value, varies
from mixpass.patterns.mask import causal_window
from mixpass.patterns.selection import match_selection, shows_complete_groups
from mixpass.patterns.trials import ratio_of


def _joined(node: Node | None, dim: int) -> list[Node]:
    """The parts that were concatenated along `dim`, counted from the end, to give `node`."""
    while op(node) is aten.reshape and node and shape(operand(node))[dim:] == shape(node)[dim:]:
        node = operand(node)
    if node is None or op(node) is not aten.cat or arguments(node)["dim"] % value(node).ndim != value(node).ndim + dim:
        return []
    return list(operand(node))


def _select(bias: Node, entries: bool, latents: int, paging: Paging) -> tuple[Node, int, bool]:
    """The node that lists each row's keys, their top-k, and whether they come in blocks."""
    match = match_selection(bias, paging.trials)
    spread = 1 if entries else match.ratio * match.block
    if match.unfinished:
        raise Refusal(bias, "its indexer may pick a group of tokens that is not complete")
    if match.ratio > 1 and not entries and not match.tail:
        raise Refusal(bias, "its first tokens see no key at all, since their group is not complete")
    if match.lists not in (1, latents):
        raise Refusal(
            bias, f"its indexer makes {match.lists} choices of keys for each token, but it has {latents} KV heads"
        )
    return page_indexer(match, spread, paging), match.top_k * spread, match.block > 1


def _bytes(spec: CacheSpec) -> str:
    fp8, plain = (spec.layout(quantized, 1).bytes_per_token for quantized in (True, False))
    return f'{fp8} bytes a token ({plain} with kv_cache_dtype="auto")'


def _note(node: Node, spec: CacheSpec, ordinary: bool) -> str:
    notes = [f"scores soft-capped at {softcap:g}"] if (softcap := arguments(node)["softcap"]) else []
    if lost := node.meta.get("unabsorbed"):
        latent = CacheSpec(lost.rank, lost.rope, spec.dtype, spec.space)
        notes.append(
            f"its latent cannot be absorbed, so it is cached as multi-head attention in {_bytes(spec)}, where the "
            f"latent would take {_bytes(latent)}: {lost.reason}"
        )
    elif ordinary:
        notes.append(f"cached in {_bytes(spec)}")
    return "; ".join(notes)


def _compressed(node: Node, paging: Paging) -> tuple[Node, Node, Node, Node, int]:
    """Where the keys are the tokens followed by compressed entries: both, their masks, and the ratio."""
    named = arguments(node)
    keys, masks = _joined(named["latent"], -2), _joined(named["bias"], -1)
    counts: list[Size] = [shape(part)[-2] for part in keys]
    ratio = ratio_of(counts[1], paging.length) if len(keys) == 2 and counts[0] == paging.length else None
    if (
        not ratio
        or counts != [shape(mask)[-1] for mask in masks]
        or named["key_up"]
        or shape(named["rope"])[2:] != (0,)
    ):
        raise Refusal(node, "its keys are neither the sequence's tokens, nor those followed by compressed entries")
    return keys[0], keys[1], masks[0], masks[1], ratio


def _page(node: Node, paging: Paging) -> AttentionKind:
    named, build = arguments(node), paging.build
    batch, queries, heads, width = shape(named["query"])
    if (batch, queries) != (1, paging.length):
        raise Refusal(node, "its queries are not the tokens of one sequence, one each")
    latent, bias, entries, ratio = named["latent"], named["bias"], None, 0
    (*rows, rank), rope_width = shape(latent)[2:], shape(named["rope"])[-1]
    latents, expandable = math.prod(rows), named["key_up"] is not None
    with build.before(node):
        selected, top_k, window, in_blocks = None, 0, 0, False
        if shape(latent)[1] != paging.length:
            latent, entries, bias, entry_bias, ratio = _compressed(node, paging)
            if varies(entry_bias):
                selected, top_k, _ = _select(entry_bias, True, latents, paging)
            elif not shows_complete_groups(entry_bias, ratio, paging.trials):
                raise Refusal(node, "its mask does not show each token exactly the compressed entries before it")
        if varies(bias) and entries is None:
            selected, top_k, in_blocks = _select(bias, False, latents, paging)
        else:
            window = causal_window(node, bias)
        sizes = heads, rank, rope_width, width - rope_width, shape(node)[3]
        kind = AttentionKind(*sizes, expandable, window, top_k, ratio, latents, in_blocks)

        # Where keys are values too, rope rotates the columns that were joined on last. Those are never quantised.
        columns = _joined(latent, -1)
        tail = shape(columns[1])[-1] if len(columns) == 2 and not (rope_width or expandable or rows) else 0
        spec = CacheSpec(rank, rope_width, value(latent).dtype, kind.space, tail, latents=latents)
        kind = replace(kind, note=_note(node, spec, ordinary=not kind.nope))
        query, latent = (
            build.reshape(named["query"], queries, heads, width),
            build.reshape(latent, queries, *rows, rank),
        )
        rope = build.reshape(named["rope"], queries, *rows, rope_width) if rope_width else None
        cache, entry_cache = paging.cache([latent, rope], spec), None
        if entries is not None:
            entries = build.reshape(entries, shape(entries)[-2], rank)
            entry_cache = paging.cache([entries], replace(spec, space=Space(ratio=ratio)))
        activations = query, latent, rope, entries, selected
        weights = named["key_up"], named["value_up"], named["sinks"]
        settings, caches = (named["scale"], window, top_k, tail), (cache, entry_cache, *paging.plan(kind))
        out = build(ops.split_attention, *activations, *weights, *settings, *caches, paging.backend, named["softcap"])
        node.replace_all_uses_with(build.reshape(out, *shape(node)))
    return kind


def page_attention(graph: Graph, context: Context) -> int:
    report, nodes = context.report, sorted(graph.find_nodes(op="call_function", target=ops.latent_attention))
    for node in nodes:
        try:
            report.findings.append(Finding(scope(node), _page(node, context.paging)))
        except Refusal as refusal:
            report.refuse(scope(node), refusal.reason, refusal.advice)
    report.findings.sort(key=lambda finding: [int(part) for part in finding.path.split(".") if part.isdecimal()])
    prune(graph)
    return sum(finding.kind is not None for finding in report.findings)
