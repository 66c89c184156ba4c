"""Takes apart what goes into a softmax and what comes out of it."""

import operator
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from mixpass.patterns.evaluate import Path
from mixpass.patterns.graph import (
    MATMULS,
    MOVES,
    Refusal,
    ancestors,
    arguments,
    aten,
    called,
    inputs,
    is_float_cast,
    is_size,
    numel,
    op,
    operand,
    shape,
    uncast,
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


Gain = tuple[Node, int]  # a mul or div by a tensor that is the same for all keys, and which of its operands that is


@dataclass(frozen=True)
class ProductTerm:
    """A matmul, the way from it to the scores, and the scales on that way which are tensors."""

    path: Path
    gains: tuple[Gain, ...]


@dataclass
class Scores:
    """The softmax's input is the sum of `products` and `masks`, with `sinks` as one more column.

    With a `softcap`, the sum `s` of the products enters as `softcap * tanh(s / softcap)`.
    """

    node: Node
    products: list[ProductTerm] = field(default_factory=list)
    masks: list[MaskTerm] = field(default_factory=list)
    sinks: Node | None = None
    softcap: float = 0.0


SUMS = (aten.add, aten.sub, aten.where, aten.masked_fill)


def _is_product(node: Node) -> bool:
    return op(node) in MATMULS and all(map(varies, node.args))


def _is_gain(gain: object, scores: Node) -> bool:
    """Whether it is one number, or one for each head or query."""
    if not isinstance(gain, Node) or is_size(gain):
        return False
    return numel(gain) == 1 or (shape(gain)[-1] == 1 != shape(scores)[-1] and not _follows_product(gain))


def _gain_side(node: Node) -> int | None:
    sides = {aten.mul: (1, 0), aten.div: (1,)}.get(op(node), ()) if not node.kwargs else ()
    return next((side for side in sides if _is_gain(node.args[side], node)), None)


def _holds_product(node: Node) -> bool:
    source = Path.behind(node).source
    if (side := _gain_side(source)) is not None:
        return _holds_product(operand(source, 1 - side))
    return any(map(_holds_product, inputs(source))) if op(source) in (*SUMS, aten.tanh) else _is_product(source)


def _follows_product(node: Node) -> bool:
    """Whether the node is computed from a matmul of tokens with tokens, with no other matmul between."""
    return any(map(_is_product, ancestors([node], lambda source: op(source) in (*MATMULS, aten.addmm))))


def attention_softmaxes(graph: Graph) -> list[Node]:
    """The softmaxes over matmuls of tokens with tokens. A router's or a sampler's logits are matmuls with weights."""
    softmaxes = graph.find_nodes(op="call_function", target=aten._softmax.default)
    return [softmax for softmax in softmaxes if _follows_product(softmax)]


def _collect(
    scores: Scores, node: Node, later: tuple[Node, ...], factor: float, gains: tuple[Gain, ...], capped: bool = False
) -> None:
    path = Path.behind(node)
    site, steps, factor = path.source, path.steps + later, path.factor * factor
    if _is_product(site):
        if scores.softcap and not capped:
            raise Refusal(site, "only a part of its scores is soft-capped")
        scores.products.append(ProductTerm(Path(site, steps, factor), gains))
        return
    if (side := _gain_side(site)) is not None and shape(operand(site, 1 - side)) == shape(site):
        known = len(scores.masks)
        if numel(operand(site, side)) != 1 and any(op(step) in MOVES for step in steps):
            raise Refusal(site, "its scores are reshaped after each head's or query's are scaled; scale the queries")
        _collect(scores, operand(site, 1 - side), steps, factor, (*gains, (site, side)), capped)
        if len(scores.masks) > known:
            raise Refusal(site, "its mask is scaled by a tensor; scale the scores before masking them")
        return
    if op(site) is aten.tanh and factor and not (gains or scores.softcap or scores.products):
        known, scores.softcap = len(scores.masks), abs(factor)
        _collect(scores, operand(site), steps, factor, gains, True)
        if len(scores.masks) > known:
            raise Refusal(site, "its scores are soft-capped after they are masked or biased, so the mask hides nothing")
        return
    terms = list(filter(_holds_product, inputs(site))) or list(filter(_follows_product, inputs(site)))
    if not terms or op(site) not in SUMS:
        raise Refusal(
            site, f"its scores pass through {called(site)}; only scaling, a tanh cap and masking can be rewritten"
        )
    if any(shape(term) != shape(site) for term in terms):
        raise Refusal(site, "its scores are broadcast")
    named = arguments(site)
    if op(site) in (aten.add, aten.sub):
        alpha = named["alpha"] if op(site) is aten.add else -named["alpha"]
        for term, weight in ((named["self"], factor), (named["other"], factor * alpha)):
            if term in terms:
                _collect(scores, term, steps, weight, gains, capped)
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
    _collect(scores, terms[0], steps, factor, gains, capped)


# A score this far below the others weighs exactly 0 in every float type.
HIDDEN = -1000.0


def _hides(term: MaskTerm) -> bool:
    """Whether the fill masks a key completely. Only then does replacing a score equal adding to it."""
    fill = term.fill
    if isinstance(fill, Node):
        source = Path.behind(fill)
        fill = operand(source.source, 1) * source.factor if op(source.source) is aten.full else None
    return isinstance(fill, int | float) and fill * term.factor <= HIDDEN


def _without_shift(node: Node) -> Node:
    """Softmax does not change when each row's maximum is subtracted."""
    if op(node) is not aten.sub or not isinstance(peak := operand(node, 1), Node):
        return node
    if op(peak) is operator.getitem and operand(peak, 1) == 0:
        peak = operand(peak)
    if op(peak) in (aten.max, aten.amax) and operand(peak) is operand(node):
        reduced = shape(operand(node, 1))
        if reduced == (*shape(node)[:-1], 1):
            return uncast(operand(node))
    return node


def split_scores(softmax: Node) -> Scores:
    node = _without_shift(uncast(operand(softmax)))
    if operand(softmax, 1) % value(node).ndim != value(node).ndim - 1:
        raise Refusal(softmax, "its softmax is not over the last axis")
    scores = Scores(node)
    if op(node) is aten.cat and len(parts := operand(node)) == 2 and shape(parts[1]) == (*shape(node)[:-1], 1):
        scores = Scores(parts[0], sinks=parts[1])
    _collect(scores, scores.node, (), 1.0, ())
    return scores


def weighted_sum(softmax: Node) -> tuple[Node, int]:
    """The first matmul that the probabilities enter, and which of its operands they are. A backward pass has others."""
    pending, entered = [softmax], []
    while pending:
        node = pending.pop()
        entered += [(user, user.args.index(node)) for user in node.users if op(user) in MATMULS]
        pending += [user for user in node.users if op(user) in MOVES or is_float_cast(user)]
    if not entered:
        raise Refusal(softmax, "its probabilities do not go straight into a matmul with values")
    return min(entered)
