"""Ops that exist only in a trace, to label places in it. The passes remove them all."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from mixpass.ops.library import define


def _only_traced() -> NoReturn:
    raise RuntimeError("this operator only labels a place in a traced graph, and cannot run")


def _like(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.new_empty(tensor.shape)


@define(_like)
def mark(tensor: Tensor, name: str) -> Tensor:
    """The same value, named."""
    _only_traced()


@define(lambda _, like, __: list(map(_like, like)))
def opaque(operands: Sequence[Tensor], like: Sequence[Tensor], call: int) -> list[Tensor]:
    """A call that is not traced, with results shaped as `like`."""
    _only_traced()
