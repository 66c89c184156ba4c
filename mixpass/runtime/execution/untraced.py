"""The copies on which a program's untraced modules run. They follow the model's version."""

from typing import Any

from torch import nn

from mixpass.compiler.pipeline import Program
from mixpass.compiler.report import refusal
from mixpass.compiler.trace.untraced import first_failure, weights_stamp
from mixpass.hf.model import isolated
from mixpass.hf.version import Version
from mixpass.patterns.graph import Scope


class Held:
    """A replay keeps this, and finds the present copy in it."""

    module: nn.Module


class UntracedModules:
    """A step runs a copy in eval mode, so what a module notes on itself, such as a loss, does not change the model."""

    def __init__(self, model: Any, program: Program) -> None:
        self._model, self._untraced = model, program.untraced
        self._held = {path: Held() for path in program.untraced}
        self._stamps = {path: each.stamp for path, each in program.untraced.items()}
        self._copied_under: Any = None

    def bind(self, version: Version) -> dict[str, Any]:
        """The modules by path, as the program's host calls take them."""
        if self._held and (under := (version.objects, *version.writes)) != self._copied_under:
            self._try_new_weights(version, stepped=bool(self._copied_under) and under[-1] != self._copied_under[-1])
            for path, held in self._held.items():
                held.module = isolated(version.modules[path])
            self._copied_under = under
        return version.modules | self._held

    def _try_new_weights(self, version: Version, stepped: bool) -> None:
        """A weight that was zero in the trial may have hidden something. No stamp shows a fused optimizer's step."""
        stamps = {path: weights_stamp(version.modules[path]) for path in self._held}
        changed = {path: each for path, each in self._untraced.items() if stepped or stamps[path] != self._stamps[path]}
        if changed and (failed := first_failure(self._model, changed)):
            path, failure = failed
            reason = f"it runs untraced, and under its new weights {failure.reason}"
            raise refusal(self._model, Scope(path, failure.line), reason, failure.advice)
        self._stamps = stamps
