"""Traces one model at a time, and keeps a runner's recent programs: switching an adapter back needs no new trace."""

import gc
import threading
from collections.abc import Hashable, Iterable
from typing import Any

from mixpass.compiler.context import Pass
from mixpass.compiler.pipeline import Program, rewrite
from mixpass.compiler.report import Finding, Report
from mixpass.compiler.trace.conventions import broken_convention
from mixpass.compiler.trace.source import function_line
from mixpass.errors import warn_caller
from mixpass.hf.fingerprint import Fingerprint, forward_hooks, global_hooks
from mixpass.hf.wrappers import package_of

KEPT_PER_MODEL = 8
HOOKING_LIBRARIES = ("transformers", "peft")  # their hooks serve training and optional outputs

_tracing = threading.Lock()  # torch's tracer patches nn.Module for the whole process


def _warn_of_hooks(model: Any, untraced: Iterable[str]) -> None:
    called = tuple(f"{path}." for path in untraced)
    for path, module in model.named_modules():
        if not f"{path}.".startswith(called) and any(
            package_of(hook) not in HOOKING_LIBRARIES for hook in forward_hooks(module)
        ):
            return warn_caller(
                f"{path or 'The model'} has a forward hook. mixpass keeps what the hook does to tensors, but does not "
                "call it in each step, so it cannot record anything."
            )


def _rewrite(model: Any, *options: Any) -> tuple[Report, Program | None]:
    if hooks := global_hooks():  # The trace runs on copies of the modules, which such a hook may not recognise.
        reason, advice = f"{hooks[0]!r} is a global forward hook", "Register it on the modules that it is meant for."
        return Report([Finding("every module", reason=reason, advice=advice, line=function_line(hooks[0]))]), None
    if broken := broken_convention(model):
        (report := Report()).refuse(*broken)
        return report, None
    result = rewrite(model, *options)
    gc.collect()  # The tracer leaves cycles that hold the weights, which `del model` would then not free.
    return result


def program_for(
    model: Any,
    structure: Hashable,
    backend: str,
    custom_passes: tuple[Pass, ...] = (),
    kept: dict[Hashable, Program] | None = None,
) -> Program:
    """`kept` holds the programs of this model's earlier structures, the least recently used first."""
    with _tracing:
        passes = Fingerprint(tuple(map(id, custom_passes)), list(custom_passes))  # A callable need not be hashable.
        kept, key = {} if kept is None else kept, (structure, backend, passes)
        program = kept.pop(key, None)
        if program is None:
            report, program = _rewrite(model, backend, custom_passes)
            report.raise_if_refused()
            assert program is not None
            _warn_of_hooks(model, report.untraced)
            for path, why in list(report.slow.items())[:1]:
                warn_caller(f"{path} will be slow: {why}. mixpass.explain(model) lists all such layers.")
            for path, why in list(report.untraced.items())[:1]:
                warn_caller(
                    f"{path} runs untraced, which is slower: {why}\nmixpass.explain(model) lists all such modules."
                )
        kept[key] = program
        if len(kept) > KEPT_PER_MODEL:
            del kept[next(iter(kept))]
        return program


def explain_model(
    model: Any, backend: str = "reference", custom_passes: tuple[Pass, ...] = (), passes: bool = False
) -> Report:
    with _tracing:
        return _rewrite(model, backend, custom_passes, passes)[0]
