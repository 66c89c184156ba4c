"""Keeps a model's recent programs, so that other options, or switching an adapter back, need no new trace."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

from mixpass.compiler.pipeline import Program, rewrite
from mixpass.compiler.report import Report

KEPT_PER_MODEL = 8

_programs: weakref.WeakKeyDictionary[Any, dict[Hashable, Program]] = weakref.WeakKeyDictionary()
_tracing = threading.Lock()  # torch's tracer patches nn.Module for the whole process


def program_for(model: Any, structure: Hashable, backend: str) -> Program:
    with _tracing:
        kept = _programs.setdefault(model, {})
        program = kept.pop((structure, backend), None)
        if program is None:
            report, program = rewrite(model, backend)
            report.raise_if_refused()
            assert program is not None
        kept[structure, backend] = program
        if len(kept) > KEPT_PER_MODEL:
            del kept[next(iter(kept))]
        return program


def explain_model(model: Any) -> Report:
    with _tracing:
        return rewrite(model, "reference")[0]
