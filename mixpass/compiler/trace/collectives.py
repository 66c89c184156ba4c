"""The collectives of a sharded model: how they enter its trace, and what must hold of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from mixpass.patterns.graph import COLLECTIVES, Refusal, arguments, op, op_name, shape, value, varies


def _all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> None:
    if async_op:
        raise RuntimeError("it starts an all_reduce that it waits for later")
    name = functional.REDUCE_OP_TO_STR[op]
    reduced = torch.ops._c10d_functional.all_reduce(tensor, name, (group or dist.group.WORLD).group_name)  # type: ignore[union-attr]
    tensor.copy_(torch.ops._c10d_functional.wait_tensor(reduced))


class FunctionalCollectives(TorchFunctionMode):
    """`dist.all_reduce` works in place and takes a process group, and a graph can hold neither."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is dist.all_reduce:
            return _all_reduce(*args, **(kwargs or {}))
        if getattr(function, "__module__", None) == dist.distributed_c10d.__name__:
            raise RuntimeError(f"it calls torch.distributed.{function.__name__}, which mixpass has no rule for")
        return function(*args, **(kwargs or {}))


@contextmanager
def sharding_unguarded(shape_env: Any) -> Iterator[None]:
    """DTensor asks whether there are tokens enough for every rank when it lists the ways to shard an op.

    That is no branch of the model: every way gives the same value, and the one that it takes is proved like all else.
    """
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    theirs = ShardingPropagator.propagate_op_sharding_non_cached

    def choose(*args: Any) -> Any:
        with shape_env.suppress_guards():
            return theirs(*args)

    with mock.patch.object(ShardingPropagator, theirs.__name__, choose):
        yield


def _members(node: Node) -> list[int]:
    return dist.get_process_group_ranks(_resolve_process_group(arguments(node)["group_name"]))


def check_collectives(graph: Graph, ranks: tuple[int, ...]) -> tuple[str, ...]:
    """Raises Refusal unless they carry tokens, among the `ranks` that take the same steps.

    Returns a description of each, which those ranks must have in common.
    """
    described = []
    for node in graph.nodes:
        if op(node) in COLLECTIVES and "group_name" in arguments(node):
            if not set(_members(node)) <= set(ranks):
                raise Refusal(node, f"its {op_name(node)} reaches ranks that hold no shard of this model's weights")
            if not varies(node):
                raise Refusal(node, f"its {op_name(node)} gathers a weight, and mixpass computes on the shards alone")
            extents = [extent if isinstance(extent, int) else "tokens" for extent in shape(node)]
            described.append(f"{node.meta['scope']}: {op_name(node)} of {extents} {value(node).dtype}")
    return tuple(described)
