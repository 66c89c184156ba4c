"""Labels each node and guard of a trace with the module, the line and the function that it came from."""

from collections.abc import Callable
from typing import Any

import sympy
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

from mixpass.compiler.trace.source import running_line
from mixpass.patterns.graph import Scope

SYNTAX = {"getitem": "indexing", "setitem": "assigning by index", "bool": "a condition on a tensor", "iter": "a loop"}


def spelling(function: Any) -> str:
    """A torch function as the model's code has it."""
    name = getattr(function, "__name__", "")
    name = function.__self__.__name__ if name == "__get__" else name.partition(".")[0].strip("_")
    return SYNTAX.get(name, name)


class Scopes(TorchFunctionMode):
    """After an error, `path` and `function` still name what raised it."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        super().__init__()
        self.shape_env = shape_env
        self.guards: list[tuple[sympy.Basic, Scope]] = []
        self.function: Any = None  # torch's function that the model is calling, if it is inside one
        self._stack: list[tuple[str, str | None]] = []

    @property
    def path(self) -> str:
        return self._stack[-1][0] if self._stack else ""

    @property
    def layer(self) -> str | None:
        return self._stack[-1][1] if self._stack else None

    @property
    def in_model_code(self) -> bool:
        return bool(self._stack) and self.function is None

    @property
    def called(self) -> str:
        return spelling(self.function)

    def here(self) -> Scope:
        return Scope(self.path, running_line() if self._stack else None)

    def label(self) -> None:
        self.guards += [(guard.expr, self.here()) for guard in self.shape_env.guards[len(self.guards) :]]
        scope = None
        for node in reversed(mode.tracer.graph.nodes) if (mode := get_proxy_mode()) else ():
            if "scope" in node.meta:
                break
            scope = self.here() if scope is None else scope
            node.meta.update(scope=scope, layer=self.layer, called=self.called)

    def run(self, path: str, is_layer: bool, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.label()
        self._stack.append((path, path if is_layer else self.layer))
        result = call(*args, **kwargs)
        self.label()
        self._stack.pop()
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.function = function
        result = function(*args, **(kwargs or {}))
        self.label()
        self.function = None
        return result
