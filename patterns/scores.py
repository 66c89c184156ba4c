"""Takes apart what goes into a softmax and what comes out of it."""

import operator
from dataclasses import dataclass, field

from torch.fx import Node

from mixpass.patterns.evaluate import Path
from mixpass.patterns.graph import (
    MATMULS,
    MOVES,
    Refusal,
    arguments,
    aten,
    inputs,
    is_float_cast,
    op,
    op_name,
    operand,
    shape,
    value,
    varies,
)


@dataclass(frozen=True)
class MaskTerm:
    """Adds `factor * mask` to `site`, or with `fill`, puts `factor * fill` where `mask` equals `fill_where`.

    `steps` lead from `site` to the scores.
    """

    site: Node
    mask: Node
    steps: tuple[Node, ...]
    factor: float
    fill: Node | float | None = None
    fill_where: bool = True


@dataclass
class Scores:
    """The softmax's input is the sum of `products` and `masks`, with `sinks` as one more column."""

    node: Node
    products: list[Path] = field(default_factory=list)
    masks: list[MaskTerm] = field(default_factory=list)
    sinks: Node | None = None


def _holds_product(node: object) -> bool:
    if not varies(node):
        return False
    assert isinstance(node, Node)
    source = Path.behind(node).source
    if op(source) in (aten.add, aten.where, aten.masked_fill):
        return any(_holds_product(term) for term in inputs(source))
    return op(source) in MATMULS and all(varies(factor) for factor in source.args)


def _collect(scores: Scores, node: Node, later: tuple[Node, ...], factor: float) -> None:
    path = Path.behind(node)
    site, steps, factor = path.source, path.steps + later, path.factor * factor
    if op(site) in MATMULS and _holds_product(site):
        scores.products.append(Path(site, steps, factor))
        return
    terms = [term for term in inputs(site) if _holds_product(term)]
    if not terms or op(site) not in (aten.add, aten.where, aten.masked_fill):
        raise Refusal(site, f"its scores pass through {op_name(site)}; only scaling and masking can be rewritten")
    if any(shape(term) != shape(site) for term in terms):
        raise Refusal(site, "its scores are broadcast")
    named = arguments(site)
    if op(site) is aten.add:
        for term, weight in ((named["self"], factor), (named["other"], factor * named["alpha"])):
            if term in terms:
                _collect(scores, term, steps, weight)
            elif isinstance(term, Node):
                scores.masks.append(MaskTerm(site, term, steps, weight))
            else:
                raise Refusal(site, "a number is added to its scores")
        return
    if op(site) is aten.masked_fill:
        term = MaskTerm(site, named["mask"], steps, factor, named["value"])
    else:
        keeps = named["self"] in terms
        term = MaskTerm(site, named["condition"], steps, factor, named["other" if keeps else "self"], not keeps)
    if len(terms) > 1 or not _hides(term):
        raise Refusal(site, "some of its scores are replaced by a value that does not hide them")
    scores.masks.append(term)
    _collect(scores, terms[0], steps, factor)


# A score this far below the others weighs exactly 0 in every float type.
HIDDEN = -1000.0


def _hides(term: MaskTerm) -> bool:
    """Only then is replacing a score the same as adding to it."""
    fill = term.fill
    if isinstance(fill, Node):
        source = Path.behind(fill)
        fill = operand(source.source, 1) * source.factor if op(source.source) is aten.full else None
    return isinstance(fill, int | float) and fill * term.factor <= HIDDEN


def _without_casts(node: Node) -> Node:
    return _without_casts(operand(node)) if is_float_cast(node) else node


def _without_shift(node: Node) -> Node:
    """Softmax does not change when each row's maximum is subtracted."""
    if op(node) is not aten.sub or not isinstance(peak := operand(node, 1), Node):
        return node
    if op(peak) is operator.getitem and operand(peak, 1) == 0:
        peak = operand(peak)
    if op(peak) in (aten.max, aten.amax) and operand(peak) is operand(node):
        reduced = shape(operand(node, 1))
        if reduced == (*shape(node)[:-1], 1):
            return _without_casts(operand(node))
    return node


def split_scores(softmax: Node) -> Scores:
    node = _without_shift(_without_casts(operand(softmax)))
    if operand(softmax, 1) % value(node).ndim != value(node).ndim - 1:
        raise Refusal(softmax, "its softmax is not over the last axis")
    scores = Scores(node)
    if op(node) is aten.cat and len(parts := operand(node)) == 2 and shape(parts[1]) == (*shape(node)[:-1], 1):
        scores = Scores(parts[0], sinks=parts[1])
    _collect(scores, scores.node, (), 1.0)
    return scores


def weighted_sum(softmax: Node) -> tuple[Node, int]:
    """The matmul that applies the probabilities to the values, and which of its operands they are."""
    pending = [softmax]
    while pending:
        node = pending.pop()
        for user in node.users:
            if op(user) in MATMULS:
                return user, user.args.index(node)
            if op(user) in MOVES or is_float_cast(user):
                pending.append(user)
    raise Refusal(softmax, "its probabilities do not go straight into a product with values")
