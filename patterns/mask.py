"""Proves that an attention mask is causal, or a causal sliding window, at every length."""

import sympy
from sympy.core.relational import Relational
from torch.fx import Node

from mixpass.patterns.elements import element, index_symbol
from mixpass.patterns.graph import Refusal, shape
from mixpass.patterns.scores import HIDDEN

HEAD, QUERY, KEY = (index_symbol(name) for name in ("head", "query", "key"))
DISTANCE = sympy.Symbol("distance", integer=True)


def bias_formula(bias: Node) -> sympy.Expr:
    """What a mask [batch, heads, queries, keys] adds to the score of HEAD, QUERY and KEY."""
    index = (0, HEAD, QUERY, KEY)
    try:
        return element(bias, tuple(0 if extent == 1 else at for extent, at in zip(shape(bias), index, strict=True)))
    except Refusal as refusal:
        raise Refusal(bias, f"its mask cannot be proved causal: {refusal.reason}") from None


def causal_window(attention: Node, bias: Node | None) -> int:
    """How many keys each query sees, counting back from its own: 0 for all. Raises Refusal for any other mask."""
    if bias is None:
        raise Refusal(attention, "its attention is not causal: it has no mask, so tokens see later tokens")
    formula = bias_formula(bias).subs(QUERY, KEY + DISTANCE)
    comparisons = {atom: sympy.expand(atom.lhs - atom.rhs) for atom in formula.atoms(Relational)}
    formula = formula.xreplace({atom: atom.func(side, 0) for atom, side in comparisons.items()})
    # Between the roots of its comparisons the formula is constant, so checking the distances near them is enough.
    distances = {-1, 0, 1}
    for side in comparisons.values():
        slope = side.coeff(DISTANCE)
        if not (slope.is_number and (side - slope * DISTANCE).is_number):
            raise Refusal(attention, "its mask depends on more than the distance between tokens")
        if slope:
            root = int(sympy.floor(DISTANCE - side / slope))
            distances |= {root - 1, root, root + 1}
    if formula.xreplace(dict.fromkeys(formula.atoms(Relational), sympy.true)).free_symbols:
        raise Refusal(attention, "its mask adds a bias that changes with the head or the position")
    added = {distance: formula.subs(DISTANCE, distance) for distance in sorted(distances)}
    if not all(term.is_number and (term.is_zero or (term - HIDDEN).is_extended_nonpositive) for term in added.values()):
        raise Refusal(attention, "its mask adds a bias to the scores, where it should only hide keys")
    visible = [distance for distance, term in added.items() if term.is_zero]
    if visible and visible[0] < 0:
        raise Refusal(attention, "its mask is not causal: tokens see later tokens")
    window = next((distance for distance in added if distance >= 0 and distance not in visible), None)
    if window is not None and (window == 0 or visible[-1] > window):
        raise Refusal(attention, "its mask is neither causal nor a sliding window: it hides keys out of turn")
    return window or 0
