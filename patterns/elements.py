"""One element of a tensor that depends on sizes alone, as a formula of its index. Masks and positions are like this."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mixpass.patterns.graph import Refusal, Size, arguments, aten, called, op, shape, size, value

Index = tuple[Any, ...]


def index_symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def _truth(term: Any) -> Any:
    return term if _is_boolean(term) else sympy.Ne(term, 0)


def _number(term: Any) -> Any:
    return sympy.Piecewise((1, term), (0, True)) if _is_boolean(term) else term


def _is_boolean(term: Any) -> bool:
    return isinstance(term, sympy.logic.boolalg.Boolean) and not isinstance(term, sympy.Symbol)


def _choose(condition: Any, yes: Any, no: Any) -> Any:
    if _is_boolean(yes) and _is_boolean(no):
        return sympy.Or(sympy.And(_truth(condition), yes), sympy.And(sympy.Not(_truth(condition)), no))
    return sympy.Piecewise((_number(yes), _truth(condition)), (_number(no), True))


def _compare(relation: Callable[..., Any]) -> Callable[..., Any]:
    def compare(left: Any, right: Any) -> Any:
        difference = sympy.piecewise_fold(_number(left) - _number(right))
        if not isinstance(difference, sympy.Piecewise):
            return relation(difference, 0)
        result = sympy.false
        for term, condition in reversed(difference.args):
            result = _choose(condition, relation(term, 0), result)
        return result

    return compare


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *terms: function(*map(_number, terms))


def _logic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *terms: function(*map(_truth, terms))


POINTWISE: dict[Any, Callable[..., Any]] = {
    aten.add: _arithmetic(operator.add),
    aten.sub: _arithmetic(operator.sub),
    aten.rsub: _arithmetic(lambda a, b: b - a),
    aten.mul: _arithmetic(operator.mul),
    aten.neg: _arithmetic(operator.neg),
    aten.floor_divide: _arithmetic(lambda a, b: sympy.floor(a / b)),
    aten.clamp_min: _arithmetic(sympy.Max),
    aten.eq: _compare(sympy.Eq),
    aten.ne: _compare(sympy.Ne),
    aten.lt: _compare(sympy.Lt),
    aten.le: _compare(sympy.Le),
    aten.gt: _compare(sympy.Gt),
    aten.ge: _compare(sympy.Ge),
    aten.logical_and: _logic(sympy.And),
    aten.logical_or: _logic(sympy.Or),
    aten.logical_not: _logic(sympy.Not),
    aten.where: _choose,
    aten.masked_fill: lambda term, condition, fill: _choose(condition, fill, term),
}
BITWISE = {aten.bitwise_and: aten.logical_and, aten.bitwise_or: aten.logical_or, aten.bitwise_not: aten.logical_not}


def _broadcast(term: Any, index: Index) -> Any:
    if not isinstance(term, Node) or not isinstance(value(term), torch.Tensor):
        return sympy.sympify(size(term))
    extents = shape(term)
    own = index[len(index) - len(extents) :]
    return element(term, tuple(0 if extent == 1 else at for extent, at in zip(extents, own, strict=True)))


def _with(index: Index, dim: int, at: Any) -> Index:
    return tuple(at if axis == dim % len(index) else kept for axis, kept in enumerate(index))


def _start(source: Node, dim: int, start: Any) -> Any:
    """Where a slice begins. The trace's guards fix the sign of a symbolic start."""
    start = start.meta["val"] if isinstance(start, Node) else start or 0
    if not statically_known_true(start < 0):
        return size(start)
    return sympy.Max(0, shape(source)[dim] + size(start))


def _regrouped(index: Index, extents: tuple[Size, ...], source: tuple[Size, ...]) -> Index | None:
    """The index before a reshape that only splits and merges axes of fixed size, such as those of the heads."""
    if not extents and not source:
        return ()
    new, old = (
        next((dim for dim, n in enumerate(each) if not isinstance(n, int)), len(each)) for each in (extents, source)
    )
    if math.prod(extents[:new]) != math.prod(source[:old]) or extents[new : new + 1] != source[old : old + 1]:
        return None
    flat = sum((at * math.prod(extents[dim + 1 : new]) for dim, at in enumerate(index[:new])), sympy.S.Zero)
    own = (flat // math.prod(source[dim + 1 : old]) % source[dim] for dim in range(old))
    rest = _regrouped(index[new + 1 :], extents[new + 1 :], source[old + 1 :])
    return None if rest is None else (*own, *index[new : new + 1], *rest)


def _concatenated(parts: list[Node], dim: int, index: Index) -> Any:
    first, *rest = parts
    if not rest:
        return element(first, index)
    extent = shape(first)[dim]
    later = _concatenated(rest, dim, _with(index, dim, index[dim] - extent))
    if extent != 1:
        return _choose(index[dim] < extent, element(first, index), later)
    # A prepended element, as in `torch.diff`, needs no case of its own if it follows the formula of the rest.
    front = element(first, _with(index, dim, 0))
    return later if front == _concatenated(rest, dim, _with(index, dim, -1)) else _choose(index[dim] < 1, front, later)


def _stored_triangle(node: Node, index: Index) -> Any:
    """A mask that the model keeps in a buffer."""
    stored = node.meta.get("tensor")
    if stored is not None and stored.ndim >= 2 and math.prod(stored.shape[:-2]) == 1 and min(stored.shape[-2:]) > 1:
        square = stored.reshape(stored.shape[-2:])
        below, above = square[1, 0], square[0, 1]
        if torch.equal(square, torch.where(torch.ones_like(square, dtype=torch.bool).tril(), below, above)):
            return _choose(index[-1] <= index[-2], sympy.sympify(below.item()), sympy.sympify(above.item()))
    raise Refusal(node, f"it reads {node.name}")


def _compute(node: Node, index: Index) -> Any:
    kind = op(node)
    if kind is None:
        return _stored_triangle(node, index)
    if kind in BITWISE and value(node).dtype == torch.bool:
        kind = BITWISE[kind]
    if kind in POINTWISE and not node.kwargs:
        return POINTWISE[kind](*(_broadcast(term, index) for term in node.args))
    named = arguments(node) if kind is not operator.getitem else {}
    source: Any = named.get("self")
    match kind:
        case aten.full:
            return sympy.sympify(size(named["fill_value"]))
        case aten.arange:
            return sympy.sympify(size(named.get("start", 0))) + index[0] * size(named.get("step", 1))
        case aten.expand | aten.clone:
            return _broadcast(source, index)
        case aten._to_copy if not value(source).is_floating_point() or value(node).is_floating_point():
            return element(source, index)
        case aten._to_copy if value(node).dtype == torch.bool:
            return element(source, index)
        case aten._to_copy if value(source).itemsize >= 4 and (whole := element(source, index)).is_integer:
            return whole  # positions that were counted in floats
        case aten.permute:
            order = [dim % len(index) for dim in named["dims"]]
            return element(source, tuple(index[order.index(dim)] for dim in range(len(index))))
        case aten.reshape if [n for n in shape(node) if n != 1] == [n for n in shape(source) if n != 1]:
            kept = iter(at for at, extent in zip(index, shape(node), strict=True) if extent != 1)
            return element(source, tuple(0 if extent == 1 else next(kept) for extent in shape(source)))
        case aten.reshape if (regrouped := _regrouped(index, shape(node), shape(source))) is not None:
            return element(source, regrouped)
        case aten.slice:
            dim = named["dim"]
            return element(source, _with(index, dim, _start(source, dim, named["start"]) + index[dim] * named["step"]))
        case aten.select:
            dim = named["dim"] % (len(index) + 1)
            return element(source, (*index[:dim], _start(source, dim, named["index"]), *index[dim:]))
        case aten.cat:
            return _concatenated(named["tensors"], named["dim"], index)
        case aten.index if len(named["indices"]) == value(source).ndim and None not in named["indices"]:
            return element(source, tuple(_broadcast(at, index) for at in named["indices"]))
        case aten.tril | aten.triu:
            offset = index[-1] - index[-2] - size(named["diagonal"])
            return _choose(offset <= 0 if kind is aten.tril else offset >= 0, element(source, index), sympy.S.Zero)
        case aten.cumsum:
            term = _number(element(source, _with(index, named["dim"], at := sympy.Dummy(integer=True))))
            if not term.has(at):
                return term * (index[named["dim"]] + 1)
    raise Refusal(node, f"it uses {called(node)}")


def element(node: Node, index: Index) -> Any:
    """A sympy number, or a sympy truth value if the node is boolean. Raises Refusal where there is no formula."""
    formula = _compute(node, tuple(map(sympy.sympify, index)))
    return _truth(formula) if value(node).dtype == torch.bool else _number(formula)


def counting(node: Node, length: Size) -> tuple[int, int] | None:
    """The first number and the step, if the node holds `length` evenly spaced whole numbers and nothing else."""
    if [extent for extent in shape(node) if extent != 1] != [length] or value(node).dtype == torch.bool:
        return None
    at = index_symbol("position")
    try:
        formula = sympy.expand(element(node, tuple(0 if extent == 1 else at for extent in shape(node))))
    except Refusal:
        return None
    first, step = formula - formula.coeff(at) * at, formula.coeff(at)
    whole = all(number.is_number and number.is_finite and (number - int(number)).is_zero for number in (first, step))
    return (int(first), int(step)) if whole and step else None
