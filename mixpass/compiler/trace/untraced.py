"""Chooses the modules that run in Python because they cannot be traced, such as a loop over experts."""

import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mixpass import torch_private
from mixpass.compiler.trace.identical_layers import find_layers
from mixpass.compiler.trace.signature import NoSignature, Seen, Signature, observe, signature_of
from mixpass.compiler.trace.trial import (
    CROWD,
    OWN_MODULE,
    NoSideEffects,
    Trial,
    TrialFailed,
    check_nothing_on_the_side,
    failures_explained,
)
from mixpass.hf import fingerprint
from mixpass.hf.model import context_length, model_device, named_tensors
from mixpass.patterns.graph import Scope


@dataclass(frozen=True)
class UntracedCall:
    """A call of a module that has passed the trial. `name` is its path within the layer that calls it."""

    signature: Signature
    name: str

    def __call__(self, held: Any, step: Mapping[str, Any], *operands: Tensor) -> list[Tensor]:
        signature, module = self.signature, held.module
        if (tokens := signature.tokens(operands)) <= CROWD:
            return [result.to(operands[0].device).contiguous() for result in signature.call(module, operands)]
        parts = [self(held, step, *self._part(operands, start)) for start in range(0, tokens, CROWD)]
        return list(map(torch.cat, zip(*parts, strict=True), signature.result_dims))

    def _part(self, operands: Sequence[Tensor], start: int) -> list[Tensor]:
        return self.signature.map_rows(lambda x, dim: x.split(CROWD, dim)[start // CROWD].contiguous(), operands)


@dataclass(frozen=True)
class Untraced:
    """A module that has passed the trial, with where and why its trace failed."""

    signature: Signature
    scope: Scope
    reason: str
    constants: list[Tensor]
    stamp: Hashable  # of the weights that it passed with


def weights_stamp(module: nn.Module) -> Hashable:
    tensors = named_tensors(module).values()
    return tuple((id(x), x.data_ptr(), x.is_inference() or torch_private.version_of(x)) for x in tensors)


def _twins(model: nn.Module, path: str) -> list[str]:
    """`path`, and then the modules of its class at the same place in other layers."""
    kind, pattern = type(model.get_submodule(path)), re.compile(re.sub(r"\d+", r"\\d+", re.escape(path)))
    alike = (other for other, module in model.named_modules() if type(module) is kind and pattern.fullmatch(other))
    return list(dict.fromkeys([path, *alike]))


def _enclosing(model: nn.Module, path: str) -> Iterator[str]:
    """`path` and the modules around it, up to its layer."""
    layers = find_layers(model)
    while path and not any(layer.startswith(f"{path}.") for layer in layers):
        yield path
        path = path.rpartition(".")[0]


class _Trials:
    def __init__(self, model: Any, paths: Collection[str]) -> None:
        self._model = model
        self._crowded: list[Any] = []  # the kinds of module that have passed with many tokens
        with failures_explained("in the model's own forward"), NoSideEffects():
            self._seen: dict[str, list[Seen]] = observe(model, paths)

    def signature(self, path: str) -> Signature:
        return signature_of(self._seen[path])

    def trial(self, path: str) -> Trial:
        module, signature = self._model.get_submodule(path), self.signature(path)
        return Trial(module, signature, self._seen[path][-1].operands, context_length(self._model))

    def passed(self, path: str) -> Trial:
        """Modules that differ only in their weights are tried with many tokens once, since that is most of the time."""
        trial, module = self.trial(path), self._model.get_submodule(path)
        trial.check_few()
        held = [each for each in named_tensors(module).values() if each.numel() <= CROWD and not each.is_meta]
        counts = [each.tolist() for each in held if each.numel() == 1 or each.dtype in (torch.int32, torch.int64)]
        if (kind := (fingerprint.of_layer_call(module, ()), self.signature(path), counts)) not in self._crowded:
            trial.check_many()
            self._crowded.append(kind)
        return trial


@contextmanager
def _trials(model: Any, paths: Collection[str]) -> Iterator[_Trials]:
    with torch.no_grad(), torch.autocast(model_device(model).type, enabled=False):
        yield _Trials(model, paths)


def leave_untraced(model: Any, untraced: dict[str, Untraced], scope: Scope, reason: str) -> dict[str, Untraced]:
    """Adds the innermost module around `scope` that passes the trial, and its twins that pass. Raises TrialFailed."""
    candidates = {path: _twins(model, path) for path in _enclosing(model, scope) if path not in untraced}
    if not candidates:
        raise TrialFailed("the module around it holds the model's layers", OWN_MODULE)
    failures: list[TrialFailed] = []
    with _trials(model, {path for twins in candidates.values() for path in twins}) as trials:
        for path, twins in candidates.items():
            try:
                passed = {path: trials.passed(path)}
                for twin in twins[1:]:
                    with suppress(NoSignature, TrialFailed):  # If its own trace fails, that is reported then.
                        passed[twin] = trials.passed(twin)
                check_nothing_on_the_side(model, passed)
            except NoSignature as error:
                failures.append(TrialFailed(str(error), OWN_MODULE))
                continue
            except TrialFailed as failure:
                failures.insert(sum(each.advice != OWN_MODULE for each in failures), failure)
                continue
            added = {
                at: Untraced(
                    trials.signature(at), scope, reason, each.constants, weights_stamp(model.get_submodule(at))
                )
                for at, each in passed.items()
            }
            inside = tuple(f"{at}." for at in added)
            return {at: each for at, each in (untraced | added).items() if not at.startswith(inside)}
    raise failures[0]


def first_failure(model: Any, untraced: Mapping[str, Untraced]) -> tuple[str, TrialFailed] | None:
    """The first of these modules that fails the trial under the model's present weights."""
    path = next(iter(untraced))
    try:
        with failures_explained("in the trial"), _trials(model, untraced) as trials:
            for path, earlier in untraced.items():
                if trials.signature(path) != earlier.signature:
                    raise NoSignature("its arguments or results have other shapes than when it was compiled")
                trials.passed(path)
    except TrialFailed as failure:
        return path, failure
    return None


def growing_tables(model: Any, path: str, short: Sequence[int], long: int) -> list[str]:
    """The module and its twins, if their branches on the length only rebuild a table, as rope's often do."""
    if path in _enclosing(model, path):
        with suppress(NoSignature, TrialFailed), _trials(model, twins := _twins(model, path)) as trials:
            if all(trials.trial(twin).is_growing_table(short, long) for twin in twins):
                return twins
    return []
