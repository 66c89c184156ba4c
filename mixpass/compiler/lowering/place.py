"""A model on several devices, or with offloaded weights, is traced as if it were all on one, and placed afterwards.

The matchers then meet no copy between devices, and like layers stay alike wherever they are.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from mixpass.compiler.builder import add_input
from mixpass.hf.placement import Placement
from mixpass.hf.rope import depends_on_length
from mixpass.ops.cache import CacheSpec


def use_stand_ins(model: nn.Module, main: torch.device, mode: FakeTensorMode) -> None:
    """Gives a borrowed model fake weights on one device."""
    made: dict[Tensor, Tensor] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        if tensor not in made:
            with mode:
                fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=main)
                made[tensor] = nn.Parameter(fake, requires_grad=False) if isinstance(tensor, nn.Parameter) else fake
            vars(made[tensor])["stands_in"] = True
        return made[tensor]

    for module in model.modules():
        if not depends_on_length(module):  # it is not traced, but run
            for held in ("_parameters", "_buffers"):
                vars(module)[held] = pytree.tree_map_only(Tensor, stand_in, dict(vars(module)[held]))


def is_stored(tensor: Tensor) -> bool:
    """Whether a tensor in a trace outlives it."""
    return not isinstance(tensor, FakeTensor) or "stands_in" in vars(tensor)


def to_device(tree: Any, device: torch.device) -> Any:
    """What a model keeps on the host, beside its accelerators, stays there."""
    return pytree.tree_map_only(Tensor, lambda each: each.to(device) if each.device.type == device.type else each, tree)


def relocate(node: Node, main: torch.device, device: torch.device) -> Node:
    """Makes an op that was traced on `main` create its result on `device`."""
    if node.kwargs.get("device") == main:
        node.update_kwarg("device", device)
    return node


def place(graph: Graph, placement: Placement, weights: list[str | Tensor], caches: list[CacheSpec]) -> list[CacheSpec]:
    """Notes each op's device and which weights are offloaded, and returns the caches with their devices.

    Layers on two devices that share a cache get one each. That is right because each op writes what it then reads.
    """
    placed: dict[tuple[int, torch.device], int] = {}
    for node in graph.nodes:
        kind, key = node.meta.get("source", (None, None))
        node.meta["offloaded"] = (
            kind == "weights" and isinstance(path := weights[key], str) and path in placement.offloaded
        )
        node.meta["device"] = placement.devices.get(node.meta.get("scope", ""), placement.main)
    old = {node: node.meta["source"][1] for node in graph.find_nodes(op="placeholder") if _is_cache(node)}
    for node in old:
        node.meta["source"] = ("replaced", None)
    for node, number in old.items():
        for user in list(node.users):
            own = placed.setdefault((number, user.meta["device"]), len(placed))
            user.replace_input_with(node, add_input(graph, f"cache_{own}", ("caches", own)))
        graph.erase_node(node)
    return [dataclasses.replace(caches[number], device=device) for number, device in placed]


def _is_cache(node: Node) -> bool:
    return bool(node.meta["source"][0] == "caches")
