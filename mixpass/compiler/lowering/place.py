"""Gives each op and each cache of a graph, which was traced on one device, the device of its module."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from mixpass.compiler.builder import add_input
from mixpass.compiler.context import Context
from mixpass.torch_private import pytree


def to_device(tree: Any, device: torch.device) -> Any:
    """What a model keeps on the host, beside its accelerators, stays there."""
    return pytree.tree_map_only(Tensor, lambda each: each.to(device) if each.device.type == device.type else each, tree)


def relocate(node: Node, main: torch.device, device: torch.device) -> None:
    """Makes an op that was traced on `main` create its result on `device`."""
    if node.kwargs.get("device") == main:
        node.update_kwarg("device", device)


def place(graph: Graph, context: Context) -> int:
    """Notes each op's device and which weights are offloaded, and lists the caches with their devices.

    Layers on two devices that share a cache get one each. That is right because each op writes what it then reads.
    """
    placement, weights, caches = context.placement, context.captured.weights, list(context.paging.caches.values())
    placed: dict[tuple[int, torch.device], int] = {}
    old: dict[Node, int] = {}
    for node in graph.nodes:
        kind, key = node.meta.get("source", (None, None))
        node.meta["offloaded"] = (
            kind == "weights" and isinstance(path := weights[key], str) and path in placement.offloaded
        )
        node.meta["device"] = placement.devices.get(node.meta.get("scope", ""), placement.main)
        if kind == "caches":
            old[node], node.meta["source"] = key, ("replaced", None)
    for node, number in old.items():
        for user in list(node.users):
            own = placed.setdefault((number, user.meta["device"]), len(placed))
            user.replace_input_with(node, add_input(graph, f"cache_{own}", ("caches", own)))
        graph.erase_node(node)
    context.caches = [dataclasses.replace(caches[number], device=device) for number, device in placed]
    return len(placed)
