"""How a module's arguments and results grow with the number of tokens, learnt from two short runs of the model."""

import functools
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mixpass import torch_private
from mixpass.hf.model import embedding_shape, isolated, model_device
from mixpass.hf.wrappers import PLAIN
from mixpass.patterns.graph import size
from mixpass.torch_private import pytree

FEW, SAMPLED = 5, 16  # tokens in the two runs


class NoSignature(Exception):
    """Why a module's calls cannot be made again for other tokens."""


@dataclass(frozen=True)
class PerToken:
    """A size: so many for each token."""

    count: int


def size_at(extent: Any, tokens: Any) -> Any:
    return extent.count * tokens if isinstance(extent, PerToken) else extent


@dataclass(frozen=True)
class TensorType:
    extents: tuple[int | PerToken, ...]
    dtype: torch.dtype

    @property
    def grows(self) -> list[PerToken]:
        return [extent for extent in self.extents if isinstance(extent, PerToken)]

    @property
    def token_dim(self) -> int | None:
        """The axis with one entry for each token, if no other axis grows."""
        return self.extents.index(PerToken(1)) if self.grows == [PerToken(1)] else None

    def shape(self, tokens: Any) -> tuple[Any, ...]:
        return tuple(size_at(extent, tokens) for extent in self.extents)


def has_rows(leaf: Any) -> bool:
    return isinstance(leaf, TensorType) and leaf.token_dim is not None


@dataclass(frozen=True)
class Signature:
    """Each leaf is a `TensorType`, a size or a constant. The `operands` of a call are its tensors."""

    argument_tree: Any
    arguments: tuple[Any, ...]
    result_tree: Any
    results: tuple[Any, ...]

    @functools.cached_property
    def operand_dims(self) -> list[int | None]:
        return [leaf.token_dim for leaf in self.arguments if isinstance(leaf, TensorType)]

    @functools.cached_property
    def result_dims(self) -> list[int]:
        return [leaf.token_dim for leaf in self.results if has_rows(leaf)]

    def tokens(self, operands: Sequence[Tensor]) -> int:
        return next(x.shape[dim] for x, dim in zip(operands, self.operand_dims, strict=True) if dim is not None)

    def accepts(self, leaves: Sequence[Any]) -> bool:
        """Whether these flattened arguments fit. Their sizes may be symbolic."""

        def plain(leaf: Any, tokens: Any) -> Any:
            if isinstance(leaf, Tensor | TensorType):
                return leaf.dtype, *map(size, leaf.shape if isinstance(leaf, Tensor) else leaf.shape(tokens))
            return size(size_at(leaf, tokens))

        if [isinstance(leaf, Tensor) for leaf in leaves] != [isinstance(leaf, TensorType) for leaf in self.arguments]:
            return False
        tokens = self.tokens([leaf for leaf in leaves if isinstance(leaf, Tensor)])
        return [plain(leaf, tokens) for leaf in leaves] == [plain(leaf, tokens) for leaf in self.arguments]

    def map_rows(self, change: Callable[[Tensor, int], Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
        """Calls `change(operand, token axis)` on each operand that has a row for each token."""
        return [x if dim is None else change(x, dim) for x, dim in zip(operands, self.operand_dims, strict=True)]

    def call(self, module: nn.Module, operands: Sequence[Tensor]) -> list[Tensor]:
        """The module's results that have a row for each token."""
        tokens, given = self.tokens(operands), iter(operands)
        leaves = [next(given) if isinstance(leaf, TensorType) else size_at(leaf, tokens) for leaf in self.arguments]
        args, kwargs = pytree.tree_unflatten(leaves, self.argument_tree)
        results, tree = pytree.tree_flatten(module(*args, **kwargs))
        if tree != self.result_tree or not all(map(functools.partial(_fits, tokens), self.results, results)):
            raise NoSignature(f"for {tokens} tokens it returns other shapes, types or constants than for {SAMPLED}")
        return [result for leaf, result in zip(self.results, results, strict=True) if has_rows(leaf)]


def _fits(tokens: int, leaf: Any, result: Any) -> bool:
    if has_rows(leaf):
        return isinstance(result, Tensor) and (result.shape, result.dtype) == (leaf.shape(tokens), leaf.dtype)
    return isinstance(leaf, TensorType) or (not isinstance(result, Tensor) and size_at(leaf, tokens) == result)


class Seen(NamedTuple):
    """One call of a module, as flattened trees."""

    tokens: int
    arguments: tuple[list[Any], Any]
    results: tuple[list[Any], Any]

    @property
    def operands(self) -> list[Tensor]:
        return [leaf for leaf in self.arguments[0] if isinstance(leaf, Tensor)]


def wrapped_copy(original: Any, paths: Collection[str], wrapper: Callable[..., Any]) -> Callable[[int], Tensor]:
    """Gives logits for so many random tokens, with `wrapper(path, call, *arguments)` in place of these modules."""
    model, generator = isolated(original, clone_buffers=True), random.Random(0)
    for path in paths:
        module = model.get_submodule(path)
        setattr(module, torch_private.CALL, functools.partial(wrapper, path, getattr(module, torch_private.CALL)))

    def logits(tokens: int) -> Any:
        ids = [[generator.randrange(embedding_shape(model)[0]) for _ in range(tokens)]]
        input_ids = torch.tensor(ids, device=model_device(original))
        return model(input_ids=input_ids, use_cache=False, return_dict=True).logits

    return logits


def observe(original: Any, paths: Collection[str]) -> dict[str, list[Seen]]:
    """The calls of these modules while a copy of the model runs on `FEW` random tokens, and then on `SAMPLED`."""
    seen: dict[str, list[Seen]] = defaultdict(list)

    def record(path: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The model may later overwrite a tensor that has rows. Any other may be a large weight.
        arguments = pytree.tree_map_only(Tensor, lambda x: x.clone() if tokens in x.shape else x, (args, kwargs))
        result = call(*args, **kwargs)
        seen[path].append(Seen(tokens, pytree.tree_flatten(arguments), pytree.tree_flatten(result)))
        return result

    run = wrapped_copy(original, paths, record)
    for tokens in FEW, SAMPLED:
        run(tokens)
    return seen


def _extent(sizes: Sequence[int], calls: Sequence[Seen]) -> int | PerToken | None:
    if len(set(sizes)) == 1:
        return sizes[0]
    count = sizes[0] // calls[0].tokens
    return PerToken(count) if list(sizes) == [count * call.tokens for call in calls] else None


def _leaf(values: Sequence[Any], calls: Sequence[Seen], is_result: bool) -> Any:
    first, verb = values[0], "returns" if is_result else "is given"
    if all(isinstance(each, Tensor) for each in values) and len({(each.ndim, each.dtype) for each in values}) == 1:
        extents: Any = tuple(_extent(sizes, calls) for sizes in zip(*(each.shape for each in values), strict=True))
        if None not in extents and (is_result or has_rows(leaf := TensorType(extents, first.dtype)) or not leaf.grows):
            return TensorType(extents, first.dtype)
        raise NoSignature(f"for {SAMPLED} tokens it {verb} a tensor {list(values[-1].shape)}, not a row for each")
    if all(type(each) is int for each in values) and (extent := _extent(values, calls)) is not None:
        return extent
    if all(isinstance(each, (*PLAIN, torch.dtype, torch.device)) for each in values):
        if len(set(values)) == 1:
            return first
        if is_result and all(isinstance(each, int | float) for each in values):
            return TensorType((), torch.float32)  # a statistic of the batch, as from `loss.item()`
    raise NoSignature(f"it {verb} a {type(first).__name__} that is not the same in every call")


def signature_of(calls: Sequence[Seen]) -> Signature:
    if {call.tokens for call in calls} != {FEW, SAMPLED}:
        raise NoSignature("the model does not call it at every length")
    parts = []
    for is_result, flattened in enumerate(([call.arguments for call in calls], [call.results for call in calls])):
        leaves, trees = zip(*flattened, strict=True)
        if any(tree != trees[0] for tree in trees):
            raise NoSignature("the number of its arguments or results changes from call to call")
        parts += [trees[0], tuple(_leaf(values, calls, bool(is_result)) for values in zip(*leaves, strict=True))]
    signature = Signature(*parts)
    if not (any(map(has_rows, signature.arguments)) and signature.result_dims):
        raise NoSignature("it does not take and return a row for each token")
    return signature
