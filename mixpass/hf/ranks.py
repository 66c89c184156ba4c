"""The processes that hold a model's shards, and how they agree on each decision.

Each runs the same program, so each comes to the same exchanges in the same order. Every exchange is a message of one
size that names its subject. Ranks that have drifted apart therefore raise an error at their next one, and do not
hang in a collective or add up different requests' tokens.
"""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from mixpass.errors import MixpassError, UnsupportedModelError

T = TypeVar("T")


def digest(item: object) -> int:
    """A hash of the item's `repr`. Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(item).encode(), digest_size=8).digest(), signed=True)


@functools.cache
def _side_channel(members: tuple[int, ...], world: Any) -> Any:
    """A gloo group, so that no exchange synchronizes a GPU or is confused with the model's own collectives."""
    return dist.new_group(list(members), backend="gloo", use_local_synchronization=len(members) < world.size())


@dataclass(frozen=True)
class Ranks:
    """The ranks that hold a model's shards. With no `members` the model is not sharded, and nothing is sent."""

    members: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.members)

    @property
    def _group(self) -> Any:
        return _side_channel(self.members, dist.group.WORLD)

    def _objects(self, item: T) -> list[T]:
        items: list[Any] = [None] * len(self.members)
        dist.all_gather_object(items, item, self._group)
        return items

    def gather(self, subject: str, number: int) -> list[int]:
        """All-gathers a number. Raises if the ranks are at exchanges with different subjects."""
        if not self:
            return [number]
        messages = torch.empty(len(self.members), 2, dtype=torch.int64, device="cpu")
        dist.all_gather(list(messages), torch.tensor([digest(subject), number], device="cpu"), self._group)
        subjects, numbers = messages.T.tolist()
        if len(set(subjects)) > 1:
            places = (f"rank {rank} is at {at}" for rank, at in zip(self.members, self._objects(subject), strict=True))
            raise _out_of_step(", ".join(places))
        return list(numbers)

    def meet(self, subject: str) -> None:
        self.gather(subject, 0)

    def all_arrive(self, seconds: float) -> bool:
        """After an error that the others may not have met. Those that did not are stuck in a collective."""
        try:
            if self:
                dist.monitored_barrier(self._group, timedelta(seconds=seconds))
        except RuntimeError:
            return False
        return True

    def any(self, subject: str, flag: bool) -> bool:
        return any(self.gather(subject, flag))

    def share(self, subject: str, item: T) -> list[T]:
        """All-gathers an object. If the ranks' items are all equal, it gives only this rank's."""
        return [item] if self._alike(subject, item) else self._objects(item)

    def _alike(self, subject: str, item: object) -> bool:
        return not self or len(set(self.gather(subject, digest(item)))) == 1

    def require_same(self, subject: str, item: object) -> None:
        if not self._alike(subject, item):
            raise _out_of_step(f"they differ in {subject}")

    @contextmanager
    def together(self, subject: str) -> Iterator[None]:
        """Raises on every rank if the block raises on any. The block must not communicate with other ranks."""
        try:
            yield
        except Exception as error:
            self.share(subject, (type(error) if isinstance(error, MixpassError) else MixpassError, str(error)))
            raise
        failures: list[Any] = self.share(subject, None)
        for rank, failure in zip(self.members, failures, strict=False):
            if failure is not None:
                raise failure[0](f"on rank {rank}: {failure[1]}")


ALONE = Ranks()


def _out_of_step(detail: str) -> MixpassError:
    return MixpassError(
        f"the ranks of this sharded model are out of step: {detail}. Every rank must make the same calls (generate, "
        "submit, step, cancel) with the same arguments, in the same order, from one thread"
    )


def ranks_of(model: nn.Module) -> Ranks:
    if not (dist.is_available() and dist.is_initialized()):
        return ALONE
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    for path, module in model.named_modules():
        if isinstance(module, FSDPModule | FullyShardedDataParallel):
            raise UnsupportedModelError(
                f"mixpass cannot serve {path or 'this model'}: FSDP gathers its weights in hooks, for ranks that hold "
                "different requests. Shard it with tp_size or ep_size, or give each rank a whole copy"
            )
    if getattr(getattr(getattr(model, "config", None), "distributed_config", None), "pp_size", 1) > 1:
        raise UnsupportedModelError(
            "mixpass cannot serve pp_size > 1, where each rank holds some of the layers. Shard the model with tp_size "
            "or ep_size, or spread its layers with a device_map"
        )
    meshes = {weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh")}
    members = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    return Ranks(tuple(sorted(members))) if len(members) > 1 else ALONE
