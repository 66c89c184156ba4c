"""Runs a module on real tensors, to learn whether each token's result depends on that token alone.

A row's result alone is the reference. Every run is on a copy of the module that cannot change the model.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from traceback import FrameSummary
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mixpass import torch_private
from mixpass.compiler.trace.identical_layers import tensors_in
from mixpass.compiler.trace.scopes import spelling
from mixpass.compiler.trace.signature import SAMPLED, NoSignature, Signature, wrapped_copy
from mixpass.compiler.trace.source import attribute_line, raising_line, running_line
from mixpass.hf.fingerprint import Walk
from mixpass.hf.model import isolated, named_tensors
from mixpass.hf.module_state import ModuleState
from mixpass.hf.wrappers import LIBRARIES, package_of
from mixpass.patterns.tokenwise import NO_NOISE

CROWD = 4096  # tokens. No step gives an untraced module more at once.
LARGEST_MENTIONED = 1 << 14
CHEAP = 256  # tokens. A larger number that is also a weight's width is taken to be only that.
WATCHED = 37  # tokens: a count that no other axis is likely to have
NUDGES = 32

KEEP_APART = "Requests share a step, so outside attention a token's result must depend on that token alone."
NO_CAPACITY = f"{KEEP_APART} Let each token choose its experts, and drop none in eval mode."
OWN_MODULE = "Remove these lines, or move them to a module of their own that takes and returns a row for each token."
NO_STATE = "Requests share the module. Keep state only `if self.training`."


class TrialFailed(Exception):
    def __init__(self, reason: str, advice: str, line: FrameSummary | None = None) -> None:
        super().__init__(reason)
        self.reason, self.advice, self.line = reason, advice, line


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, nn.Parameter) else 0


class NoSideEffects(torch_private.TorchDispatchMode):
    """Stops a write to a tensor that is older than this mode, a random number and a collective, before it happens."""

    def __init__(self) -> None:
        super().__init__()
        self.read: dict[int, Tensor] = {}  # the older tensors, by their storage
        self._made = {0}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = torch_private.schema_of(function).arguments
        named = dict(zip((each.name for each in declared), args, strict=False)) | (kwargs or {})
        written = [named.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        written = [] if torch.Tag.inplace_view in function.tags else written
        if any(tensor.numel() and _storage(tensor) not in self._made for tensor in tensors_in(written)):
            advice = f"Do not write to an argument in place. {NO_STATE}"
            raise TrialFailed("it changes a tensor that outlives the call", advice)
        if torch.Tag.nondeterministic_seeded in function.tags and "attention" not in function.__name__:
            raise TrialFailed("it draws random numbers even in eval mode", NO_NOISE)
        if "c10d" in function.namespace:
            raise TrialFailed("it calls torch.distributed", "Only a module that can be traced may do that.")
        result = function(*args, **(kwargs or {}))
        is_literal = function is torch.ops.aten.lift_fresh.default  # as from `torch.tensor([...])`
        given = {} if is_literal else {_storage(tensor): tensor for tensor in tensors_in(named)}
        self.read |= {key: tensor for key, tensor in given.items() if key not in self._made}
        self._made.update(set(map(_storage, tensors_in(result))) - given.keys())
        return result


class _NaNWatch(TorchFunctionMode):
    """Notes the first call whose result has NaN in another token's row than `row`."""

    def __init__(self, tokens: int, row: int) -> None:
        super().__init__()
        self._others = torch.arange(tokens) != row
        self.first: tuple[str, FrameSummary | None] | None = None
        self.attends = False  # whether it had by then compared each token with each

    def has_spread(self, x: Tensor) -> bool:
        if type(x) is not Tensor or x.shape.count(tokens := len(self._others)) != 1:
            return False
        return bool(x.isnan().movedim(x.shape.index(tokens), 0).reshape(tokens, -1).any(1).cpu()[self._others].any())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        changed = args[0] if function is Tensor.__setitem__ else result
        if "empty" in (name := spelling(function)) and isinstance(result, Tensor):
            result.zero_()  # Its memory may hold NaN by chance.
        elif self.first is None:
            tensors = tensors_in(changed)
            self.attends |= "attention" in name or any(x.shape.count(len(self._others)) > 1 for x in tensors)
            self.first = (name, running_line()) if any(map(self.has_spread, tensors)) else None
        return result


@contextmanager
def failures_explained(when: str) -> Iterator[None]:
    """Whatever the model's code raises in this block fails the trial, at the line that raised it."""
    try:
        yield
    except TrialFailed as failure:
        failure.line = failure.line or raising_line(failure)
        raise
    except NoSignature as error:
        raise TrialFailed(str(error), "Return the same kinds of values for any number of tokens.") from None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        reason = f"{when} it raises {type(error).__name__}: {cause}"
        raise TrialFailed(reason, "It must run in eval mode for any number of tokens.", raising_line(error)) from error


def tolerance_for(tensors: Sequence[Tensor]) -> float:
    """The relative error of a row that another order of summation explains."""
    reduced = torch.get_float32_matmul_precision() != "highest"
    return max([5e-3 if reduced else 3e-5, *(3 * torch.finfo(x.dtype).eps for x in tensors if x.is_floating_point())])


def row_errors(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """For each row, the largest relative error among the results [rows, width]."""
    errors = []
    for got, right in zip(actual, expected, strict=True):
        got, right = (x.to("cpu", torch.promote_types(x.dtype, torch.float32)) for x in (got, right))
        difference = (got - right).masked_fill((got == right) | (got.isnan() & right.isnan()), 0)
        norms = right.nan_to_num(0, 0, 0).norm(dim=1)  # In a row that nearly cancels, rounding is relatively large.
        errors.append(difference.norm(dim=1) / norms.clamp(min=1e-30 + 0.1 * norms.median().item()))
    return torch.stack(errors).nan_to_num(math.inf, math.inf).amax(0)


def mentioned_lengths(module: nn.Module) -> list[int]:
    """The numbers in the module's code and settings that it might compare a count of tokens with."""
    modules = dict(module.named_modules())
    walk = Walk(modules, any_tensors=True)
    for each in modules.values():
        if package_of(type(each)) not in LIBRARIES:
            walk.module(each)
    read, tensors = set().union(*walk.names), named_tensors(module).values()
    numbers = [
        item for name, item in zip(walk.values, walk.values[1:], strict=False) if type(name) is str and name in read
    ]
    numbers += [number for code in walk.values if isinstance(code, CodeType) for number in code.co_consts]
    numbers += [x.item() for x in (*tensors, *walk.tensors) if x.numel() == 1 and not x.is_meta]
    widths = {extent for tensor in tensors for extent in tensor.shape if extent > CHEAP}
    whole = {int(n) for n in numbers if type(n) in (int, float) and SAMPLED < n <= LARGEST_MENTIONED}
    return sorted({length for number in whole - widths for length in (number, number + 1)})


class Trial:
    """`samples` are the module's operands for `SAMPLED` tokens of a real forward. Each check raises TrialFailed."""

    def __init__(self, module: nn.Module, signature: Signature, samples: list[Tensor], context: int) -> None:
        self._original, self._signature, self._samples, self._context = module, signature, samples, context
        self._generator = torch.Generator().manual_seed(0)
        self._tolerance = tolerance_for(samples)
        self._alone: list[Tensor] = []
        self.constants: list[Tensor] = []  # that it reads and does not hold, such as those in a hook's closure

    def _start_afresh(self) -> ModuleState:
        self._module = isolated(self._original, clone_buffers=True)
        return ModuleState(self._module)

    def _refuse_state(self, state: ModuleState, reason: str) -> None:
        for path, name in state.changed():
            line = attribute_line(self._module.get_submodule(path), name)
            raise TrialFailed(f"{reason}, in `{f'{path}.{name}'.lstrip('.')}`", NO_STATE, line)

    def _rows(self, rows: Tensor) -> list[Tensor]:
        return self._signature.map_rows(lambda x, dim: x.index_select(dim, rows.to(x.device)), self._samples)

    def _run(self, operands: list[Tensor]) -> list[Tensor]:
        """Each result as [tokens, width]."""
        tokens = self._signature.tokens(operands)
        with failures_explained(f"for {tokens} token{'s' * (tokens > 1)}"):
            results = self._signature.call(self._module, operands)
        dims = self._signature.result_dims
        return [x.movedim(dim, 0).reshape(tokens, -1).clone() for x, dim in zip(results, dims, strict=True)]

    def _is_near_tie(self, row: Tensor, results: list[Tensor], error: float) -> bool:
        """Whether the row gives these results alone too, if it is rounded otherwise. A tie picks another expert."""

        def nudged(x: Tensor, _: int) -> Tensor:
            noise = torch.randn(x.shape, generator=self._generator, device="cpu").to(x.device)
            return (x * (1 + noise * self._tolerance / 3)).to(x.dtype) if x.is_floating_point() else x

        others = (self._run(self._signature.map_rows(nudged, self._rows(row))) for _ in range(NUDGES))
        return any(row_errors(results, other) < error / 3 for other in others)

    def _expect(self, rows: Tensor, results: list[Tensor], when: str, advice: str) -> None:
        errors = row_errors(results, [alone[rows] for alone in self._alone])
        while (error := errors.max().item()) > self._tolerance:
            at = errors.argmax()[None]
            worst = [result[at] for result in results]
            if not self._is_near_tie(rows[at], worst, error):
                size = f" by {100 * error:.2g}%" if error < 0.995 else ""
                raise TrialFailed(f"a token's result changes{size} {when}", advice)
            errors[(rows == rows[at]) & (row_errors(results, worst) <= self._tolerance)] = 0
            errors[at] = 0

    def _check(self, rows: Tensor, when: str, advice: str = KEEP_APART) -> None:
        self._expect(rows, self._run(self._rows(rows)), when, advice)

    def _drawn(self, tokens: int) -> Tensor:
        return torch.randint(SAMPLED, (tokens,), generator=self._generator, device="cpu")

    def _check_state(self) -> None:
        """A module may note something of its last call, such as a loss. The same call again must then note the same."""
        operands = self._rows(torch.arange(SAMPLED))
        with NoSideEffects() as watch:
            self._run(operands)
        held = {*map(_storage, operands), *map(_storage, named_tensors(self._module).values())}
        self.constants = [tensor for key, tensor in watch.read.items() if key not in held]
        before = ModuleState(self._module)
        with NoSideEffects():
            self._run(operands)
        self._refuse_state(before, "it keeps state between calls")

    def _check_leaks(self) -> None:
        """NaN in one token reaches any that read it, even through a weight of zero, and shows at which line."""
        rows, row = self._drawn(WATCHED), WATCHED // 2

        def poisoned(x: Tensor, dim: int) -> Tensor:
            return x.index_fill(dim, torch.tensor([row], device=x.device), math.nan) if x.is_floating_point() else x

        operands, watch = self._signature.map_rows(poisoned, self._rows(rows)), _NaNWatch(WATCHED, row)
        try:
            with watch:
                results = self._run(operands)
        except TrialFailed:  # It may rightly reject NaN.
            return
        new = (got.isnan() & ~alone[rows].isnan() for got, alone in zip(results, self._alone, strict=True))
        if watch.first and any(each[:row].any() or each[row + 1 :].any() for each in new):
            if watch.attends:
                raise TrialFailed("it holds attention", OWN_MODULE)
            function, line = watch.first
            raise TrialFailed(f"{function} brings one token's values to another", KEEP_APART, line)

    def _check_beside(self, others: list[Tensor], when: str) -> None:
        """A leak that is tiny, or that only an outlier or a similar token sets off, shows between such rows."""

        def between(x: Tensor, other: Tensor, dim: int) -> Tensor:
            return torch.stack([other, x, other], dim + 1).flatten(dim, dim + 1)

        rows = torch.arange(SAMPLED)
        pairs = zip(self._samples, others, self._signature.operand_dims, strict=True)
        try:
            results = self._run([x if dim is None else between(x, other, dim) for x, other, dim in pairs])
        except TrialFailed:  # It may rightly reject such rows.
            return
        own = [result[1::3] for result in results]
        if any((got.isnan() & ~alone.isnan()).any() for got, alone in zip(own, self._alone, strict=True)):
            raise TrialFailed(f"a token's result turns to NaN {when}", KEEP_APART)
        if not any(x.isnan().any() for x in (*others, *results)):  # After a NaN, `if weights.sum() > 0` skips experts.
            self._expect(rows, own, when, KEEP_APART)

    def _scaled(self, factor: float) -> list[Tensor]:
        return self._signature.map_rows(lambda x, _: x * factor if x.is_floating_point() else x, self._samples)

    def _moved_to(self, end: int) -> list[Tensor]:
        """The samples, with any positions among them moved to end there."""
        return self._signature.map_rows(lambda x, _: x + (end - SAMPLED) if are_positions(x) else x, self._samples)

    def check_few(self) -> None:
        every = torch.arange(SAMPLED)
        self._start_afresh()
        self._check_state()
        after_others = self._run(self._rows(every[:1]))
        fresh = self._start_afresh()
        rows = [self._run(self._rows(row)) for row in every.split(1)]
        self._alone = [torch.cat(results) for results in zip(*rows, strict=True)]
        self._tolerance = tolerance_for([*self._samples, *self._alone])
        if row_errors(after_others, rows[0]) > self._tolerance:
            self._refuse_state(fresh, "a token's result depends on what earlier calls have left")
            raise TrialFailed("a token's result depends on earlier calls", NO_STATE)
        self._check_leaks()
        self._check(every, "when it runs with other tokens, and not alone", NO_CAPACITY)
        self._check(every.flip(0), "when the tokens are reordered")
        for tokens in 2, 3, 7, 4 * SAMPLED + 3:
            self._check(self._drawn(tokens), f"when it runs among {tokens} tokens", NO_CAPACITY)
        for factor in -1, 0, 1.01, 1.1, 30, 1e4, math.nan:
            self._check_beside(self._scaled(factor), f"when the other tokens are multiplied by {factor:g}")
        if any(map(are_positions, self._samples)):
            # On a GPU, an index past a table's end is fatal to the process.
            for end in [self._context, 4 * self._context][: 1 + self._samples[0].is_cpu]:
                self._check_beside(self._moved_to(end), f"beside a token at position {end - 1:,}")
        self._check(every, "after other calls", NO_STATE)

    def check_many(self) -> None:
        """Equal tokens all pick the same experts, which overflows any capacity."""
        counts = sorted({*range(4, SAMPLED), *mentioned_lengths(self._original)} - {CROWD})
        # Only some experts may have one, so each row has a turn.
        crowds = [CROWD, CROWD, *[CROWD // SAMPLED] * SAMPLED, *(count for count in counts if count > CROWD)]
        for turn, tokens in enumerate(crowds):
            rows = torch.full([tokens], turn % SAMPLED, device="cpu")
            self._check(rows, f"among {tokens:,} equal tokens, as at a capacity", NO_CAPACITY)
        for tokens in [*(count for count in counts if count < CROWD), CROWD]:
            self._check(self._drawn(tokens), f"when it runs among {tokens:,} tokens", NO_CAPACITY)

    def is_growing_table(self, short: Sequence[int], long: int) -> bool:
        """Whether it rebuilds something for `long` tokens, and then gives the same first rows as for the `short`."""

        def run(tokens: int) -> tuple[list[Tensor], bool]:
            def grown(x: Tensor, dim: int) -> Tensor:
                rows = x.narrow(dim, 0, 1).expand(*x.shape[:dim], tokens, *x.shape[dim + 1 :])
                return torch.arange(tokens).to(x).view(rows.shape) if are_positions(x) else rows

            fresh = self._start_afresh()
            with NoSideEffects():
                return self._run(self._signature.map_rows(grown, self._samples)), bool(fresh.changed())

        rebuilt, has_grown = run(long)
        tolerance = tolerance_for([*self._samples, *rebuilt])
        return has_grown and all(
            row_errors(run(tokens)[0], [table[:tokens] for table in rebuilt]).max() <= tolerance for tokens in short
        )


def check_nothing_on_the_side(model: Any, paths: Collection[str]) -> None:
    """A step runs copies of these modules, so the model sees only what they return. That must give the same logits."""

    def apart(path: str, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = torch_private.pytree.tree_map(lambda leaf: leaf, (args, kwargs))  # new lists and dicts
        return isolated(model.get_submodule(path), clone_buffers=True)(*args, **kwargs)

    def logits(hidden: Collection[str]) -> list[Tensor]:
        return [wrapped_copy(model, hidden, apart)(SAMPLED)[0]]

    advice = "Return that value with its result, and pass it on as an argument."
    with failures_explained("in the model's own forward"):
        expected = logits(())
    try:
        with failures_explained("without that"):
            drift = row_errors(logits(paths), expected).median()
    except TrialFailed as failure:
        reason = f"the model reads what it leaves on itself or in an argument, and {failure.reason}"
        raise TrialFailed(reason, advice, failure.line) from failure
    if drift > 1e-6 and drift > 4 * row_errors(logits(()), expected).median():  # A GPU's sums vary from run to run.
        raise TrialFailed("the logits depend on what it leaves on itself or in an argument", advice)


def are_positions(operand: Tensor) -> bool:
    return operand.numel() == SAMPLED and operand.flatten().tolist() == list(range(SAMPLED))
