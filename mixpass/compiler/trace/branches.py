"""Records the model's branches on the sequence length that tracing leaves no guard for.

torch assumes that a symbolic size is at least 2, so it evaluates `length == 1` to False and adds no guard.
"""

from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from mixpass.compiler.trace.scopes import Scopes
from mixpass.compiler.trace.source import is_running_in
from mixpass.patterns.graph import Scope

# transformers only skips the mask for one token, where it hides nothing. To check that would double all tracing.
TRUSTED = (
    "torch.distributed",
    "transformers.masking_utils",
    "transformers.modeling_attn_mask_utils",
    "transformers.integrations.sdpa_attention",
)


class Untraceable(RuntimeError):
    """Raised into a traced forward. The message says what the model does, as in "it loops over its tokens"."""


class BranchRecorder(ShapeEnv):
    """A ShapeEnv that lists the model's conditions that differ between lengths 1 and 2, each with its place.

    With `as_one_token`, it evaluates those conditions as for length 1.
    """

    def __init__(self, as_one_token: bool = False) -> None:
        super().__init__()
        self.one_token_tests: list[tuple[sympy.Basic, Scope]] = []
        self.scopes = Scopes(self)
        self._as_one_token = as_one_token

    def _refine_ranges(self, expr: Any) -> None:
        """Disabled: after a top-k's guard, ShapeEnv would take the length to be large and drop later guards."""

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.scopes.in_model_code:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        test = sym_node.expr
        if sym_node.pytype is bool:
            one, two = (bool(test.xreplace(dict.fromkeys(test.free_symbols, sympy.Integer(n)))) for n in (1, 2))
            if one != two == sym_node.hint and not is_running_in(TRUSTED):
                self.one_token_tests.append((test, self.scopes.here()))
                if self._as_one_token:
                    return one
        elif test.free_symbols and test.is_polynomial():
            raise Untraceable("it takes the number of tokens as a Python number, as len() and range() do")
        result = super().evaluate_sym_node(sym_node, *args, **kwargs)
        self.scopes.label()
        return result
