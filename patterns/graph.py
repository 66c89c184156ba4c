"""Reading a normalised ATen graph: shapes, dependencies, and the refusal that every matcher can raise."""

import math
from collections.abc import Callable, Iterable
from traceback import FrameSummary
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from mixpass.torch_private import schema_of

aten = torch.ops.aten

Size = Any  # an int, or a sympy expression

# Ops that only move the elements of their first argument.
MOVES = {aten.reshape, aten.permute, aten.expand, aten.slice, aten.select, aten.clone}
MATMULS = {aten.mm, aten.bmm}
# Between the ranks of a sharded model. The first two start one, and the last gives its result.
all_reduce, all_gather, wait = (
    getattr(torch.ops._c10d_functional, name, object())  # torch may be built without them
    for name in ("all_reduce", "all_gather_into_tensor", "wait_tensor")
)
COLLECTIVES = {all_reduce, all_gather, wait}
ROOT = "the model's forward"  # in place of an empty path


class Scope(str):
    """A module's path that also holds the line of source that was running in it. A refusal shows that line."""

    line: FrameSummary | None

    def __new__(cls, path: str, line: FrameSummary | None = None) -> "Scope":
        self = super().__new__(cls, path)
        self.line = line
        return self


def line_of(path: str) -> FrameSummary | None:
    return getattr(path, "line", None)


class Refusal(Exception):
    """Why the graph around `node` cannot be rewritten, and what the user can do, if not what the pass usually says."""

    def __init__(self, node: Node, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.node, self.reason, self.advice = node, reason, advice

    @property
    def scope(self) -> str:
        return scope(self.node)


def scope(node: Node) -> Scope:
    """The module that was running when `node` was recorded."""
    path = node.meta.get("scope", "")
    return Scope(path or ROOT, line_of(path))


def op(node: Any) -> Any:
    """A node's operator without its overload, or None if it calls none."""
    if not isinstance(node, Node) or node.op != "call_function":
        return None
    return getattr(node.target, "overloadpacket", node.target)


def op_name(node: Node) -> str:
    return getattr(op(node), "__name__", node.name)


def called(node: Node) -> str:
    """The function that the model's code called, for a message: `conv1d`, where the op is `convolution`."""
    return node.meta.get("called") or op_name(node).strip("_")


def arguments(node: Node) -> dict[str, Any]:
    """An operator call's arguments by name, defaults included."""
    schema = schema_of(node.target).arguments
    named = {argument.name: argument.default_value for argument in schema}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def operand(node: Node, position: int = 0) -> Any:
    return node.args[position]


def value(node: Node) -> Tensor:
    return node.meta["val"]


def is_size(node: Node) -> bool:
    return not isinstance(node.meta.get("val"), Tensor | tuple | list)


def size(number: Any) -> Size:
    """A size, whether a graph node, a SymInt or an int, as an int or a sympy expression."""
    if isinstance(number, Node):
        number = number.meta["val"]
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        number = number.node.expr
    return int(number) if isinstance(number, sympy.Integer) else number


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(size(extent) for extent in value(node).shape)


def numel(node: Node) -> Size:
    return size(math.prod(shape(node)))


def dynamic_dims(node: Node) -> list[int]:
    return [dim for dim, extent in enumerate(shape(node)) if not isinstance(extent, int)]


def inputs(node: Node) -> list[Node]:
    """The nodes whose data `node` reads: sizes are left out."""
    return [source for source in node.all_input_nodes if not is_size(source)]


def ancestors(
    nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False, reads: Callable[[Node], list[Node]] = inputs
) -> set[Node]:
    """`nodes` and all that they read, not looking behind those where `stop` holds."""
    found = set(nodes)
    pending = list(found)
    while pending:
        node = pending.pop()
        fresh = [] if stop(node) else [source for source in reads(node) if source not in found]
        found.update(fresh)
        pending.extend(fresh)
    return found


def varies(node: Any) -> bool:
    """Whether a value depends on the tokens, rather than on weights and sizes alone."""
    return isinstance(node, Node) and node.meta["varies"]


def unmasked(node: Node) -> Node:
    """`node` before any `masked_fill` whose mask does not depend on the tokens."""
    while op(node) is aten.masked_fill and not varies(operand(node, 1)):
        node = operand(node)
    return node


def is_float_cast(node: Node) -> bool:
    """A change of precision that keeps the value: casts to fp8 or to integers are part of a model's arithmetic."""
    return op(node) is aten._to_copy and all(
        value(side).is_floating_point() and value(side).itemsize >= 2 for side in (node, operand(node))
    )


def uncast(node: Any) -> Any:
    """`node` before any changes of precision."""
    return uncast(operand(node)) if is_float_cast(node) else node


def scalar_factor(node: Node) -> float | None:
    """The number by which `node` multiplies its first argument, if that is all it does."""
    if op(node) in (aten.mul, aten.div) and isinstance(number := node.args[1], int | float) and not node.kwargs:
        return number if op(node) is aten.mul else 1 / number
    return None
