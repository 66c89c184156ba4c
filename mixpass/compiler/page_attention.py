"""Turns each stateless attention op into the boundary-split op: its cache and the step's plan become graph inputs."""

from dataclasses import dataclass, field

from torch.fx import Node

from mixpass import ops
from mixpass.compiler.builder import Builder, add_input
from mixpass.patterns.graph import Refusal, Size, arguments, shape
from mixpass.patterns.mask import causal_window
from mixpass.plan import AttentionKind


@dataclass
class Paging:
    """The caches and plans that the paged graph reads. Layers that read one latent share its cache."""

    backend: str
    length: Size
    caches: dict[tuple[Node, Node], int] = field(default_factory=dict)
    kinds: list[AttentionKind] = field(default_factory=list)


def page_attention(build: Builder, node: Node, paging: Paging) -> AttentionKind:
    named = arguments(node)
    batch, queries, heads, width = shape(named["query"])
    _, keys, rank = shape(named["latent"])
    if (batch, queries, keys) != (1, paging.length, paging.length):
        raise Refusal(node, "its queries and keys are not the tokens of one sequence, one each")
    window = causal_window(node, named["bias"])
    rope_width = shape(named["rope"])[2]
    expandable = named["key_up"] is not None
    kind = AttentionKind(heads, rank, rope_width, width - rope_width, shape(node)[3], window, expandable)
    if kind not in paging.kinds:
        paging.kinds.append(kind)
    plan = paging.kinds.index(kind)
    with build.before(node):
        query, latent, rope = (
            build.reshape(named[name], *shape(named[name])[1:]) for name in ("query", "latent", "rope")
        )
        number = paging.caches.setdefault((latent, rope), len(paging.caches))
        cache = add_input(node.graph, f"cache_{number}", ("caches", number))
        tensors, counts = (add_input(node.graph, name, ("step", name)) for name in plan_names(plan))
        weights = named["key_up"], named["value_up"], named["sinks"]
        settings = named["scale"], window, cache, tensors, counts, paging.backend
        out = build(ops.split_attention, query, latent, rope, *weights, *settings)
        node.replace_all_uses_with(build.reshape(out, *shape(node)))
    return kind


def plan_names(plan: int) -> tuple[str, str]:
    return f"plan_{plan}_tensors", f"plan_{plan}_counts"
