"""Records the model's branches on the sequence length that tracing leaves no guard for.

torch assumes that a symbolic size is at least 2, so it evaluates `length == 1` to False and adds no guard.
"""

import sys
from collections.abc import Callable
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

# `bool(SymBool)` reaches the ShapeEnv through these modules.
PLUMBING = ("torch", "torch.fx.experimental.sym_node")
# Branches in these are not the model's own. transformers' only skip the mask for one token, where it hides nothing.
TRUSTED = ("torch.", "mixpass.", "transformers.masking_utils", "transformers.integrations.sdpa_attention")


def _asked_by_the_model() -> bool:
    frame: Any = sys._getframe(2)
    entry = None
    while (module := frame.f_globals.get("__name__", "")) in PLUMBING:
        entry, frame = frame.f_code.co_name, frame.f_back
    return entry == "__bool__" and not module.startswith(TRUSTED)


class BranchRecorder(ShapeEnv):
    """A ShapeEnv that lists the model's conditions that differ between lengths 1 and 2, each with its module.

    With `as_one_token`, it evaluates those conditions as for length 1.
    """

    def __init__(self, as_one_token: bool = False) -> None:
        super().__init__()
        self.one_token_tests: list[tuple[sympy.Basic, str]] = []
        self.running_module: Callable[[], str] = str
        self._as_one_token = as_one_token

    def _refine_ranges(self, expr: Any) -> None:
        """Disabled: after a top-k's guard, ShapeEnv would take the length to be large and drop later guards."""

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if _asked_by_the_model():
            test = sym_node.expr
            one, two = (bool(test.xreplace(dict.fromkeys(test.free_symbols, sympy.Integer(n)))) for n in (1, 2))
            if one != two == sym_node.hint:
                self.one_token_tests.append((test, self.running_module()))
                if self._as_one_token:
                    return one
        return super().evaluate_sym_node(sym_node, *args, **kwargs)
