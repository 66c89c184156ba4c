"""Traces a sharded model's collectives as functional ops."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mixpass import torch_private
from mixpass.compiler.trace.branches import Untraceable


def _all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> None:
    if async_op:
        raise Untraceable("it starts an all_reduce that it waits for later")
    name = torch_private.REDUCE_OP_TO_STR[op]
    reduced = torch.ops._c10d_functional.all_reduce(tensor, name, (group or dist.group.WORLD).group_name)  # type: ignore[union-attr]
    tensor.copy_(torch.ops._c10d_functional.wait_tensor(reduced))


class FunctionalCollectives(TorchFunctionMode):
    """Replaces `dist.all_reduce` with its functional op: a graph holds no in-place op and no process group."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is dist.all_reduce:
            return _all_reduce(*args, **(kwargs or {}))
        if getattr(function, "__module__", None) == dist.distributed_c10d.__name__:
            raise Untraceable(f"it calls torch.distributed.{function.__name__}, which mixpass has no rule for")
        return function(*args, **(kwargs or {}))


@contextmanager
def sharding_unguarded(shape_env: Any) -> Iterator[None]:
    """Suppresses the guards on the length that DTensor adds while it picks a sharding strategy for an op.

    They are no branch of the model: every strategy gives the same value, and the chosen one is proved like any other
    op.
    """
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return

    theirs = torch_private.ShardingPropagator.propagate_op_sharding_non_cached

    def choose(*args: Any) -> Any:
        with shape_env.suppress_guards():
            return theirs(*args)

    with patch.object(torch_private.ShardingPropagator, theirs.__name__, choose):  # It offers no hook.
        yield
