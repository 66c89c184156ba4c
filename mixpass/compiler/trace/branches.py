"""Sees the tests of the length that a trace would keep to itself.

torch takes a symbolic size to be at least 2. So it answers `length == 1` with no, and leaves no guard.
"""

import sys
from collections.abc import Callable
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

# A SymBool's truth is asked for through these modules alone.
PLUMBING = ("torch", "torch.fx.experimental.sym_node")
# Their tests are not the model's. transformers only leaves out a mask that hides nothing from a single token.
TRUSTED = ("torch.", "mixpass.", "transformers.masking_utils", "transformers.integrations.sdpa_attention")


def _asked_by_the_model() -> bool:
    frame: Any = sys._getframe(2)
    entry = None
    while (module := frame.f_globals.get("__name__", "")) in PLUMBING:
        entry, frame = frame.f_code.co_name, frame.f_back
    return entry == "__bool__" and not module.startswith(TRUSTED)


class BranchRecorder(ShapeEnv):
    """Lists the model's tests that come out otherwise for one token than for two, each with its module.

    With `as_one_token`, it answers those tests as for one token.
    """

    def __init__(self, as_one_token: bool = False) -> None:
        super().__init__()
        self.one_token_tests: list[tuple[sympy.Basic, str]] = []
        self.running_module: Callable[[], str] = str
        self._as_one_token = as_one_token

    def _refine_ranges(self, expr: Any) -> None:
        """ShapeEnv learns from a top-k's guard that the length is large, and then answers later tests with no guard."""

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if _asked_by_the_model():
            test = sym_node.expr
            one, two = (bool(test.xreplace(dict.fromkeys(test.free_symbols, sympy.Integer(n)))) for n in (1, 2))
            if one != two == sym_node.hint:
                self.one_token_tests.append((test, self.running_module()))
                if self._as_one_token:
                    return one
        return super().evaluate_sym_node(sym_node, *args, **kwargs)
