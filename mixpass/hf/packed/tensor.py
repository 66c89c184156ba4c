"""What a model's own code sees of a packed weight: a read-only tensor that is dequantized only when it has to be."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mixpass import ops, torch_private
from mixpass.errors import MixpassError
from mixpass.kernels.weights import Packed
from mixpass.ops.backends import choose_backend
from mixpass.ops.offloaded import Offloaded
from mixpass.torch_private import pytree

TRACED = "traced"  # In place of a backend: matmuls are spelled with plain weights, for the compiler to match.
FROZEN = (
    "a packed or offloaded weight is frozen, so nothing can be written or merged into it. Leave an adapter unmerged, "
    "or merge it into the plain model and load that with `weights`"
)

METADATA = {"shape", "size", "ndim", "dim", "numel", "stride", "dtype", "device", "layout", "element_size", "__len__"}
METADATA |= {"requires_grad", "grad", "grad_fn", "is_leaf", "is_floating_point", "is_complex", "is_meta", "is_cuda"}
VIEWS = {"__getitem__", "view", "reshape", "flatten", "unflatten", "T", "mT", "t", "transpose", "permute", "data"}
VIEWS |= {"select", "narrow", "chunk", "split", "unbind", "diagonal", "detach", "squeeze", "unsqueeze"}
READS = ("__iter__", "__int__", "__index__", "__invert__")


class LowRank(NamedTuple):
    """`scale * left @ right` for each expert, as LoRA adds it."""

    left: Tensor  # [experts, out, rank]
    right: Tensor  # [experts, rank, in]
    scale: float


def _writes(name: str) -> bool:
    return (
        name in ("__set__", "__setitem__")
        or (name.startswith("__i") and name not in READS)
        or name[-1] == "_" != name[-2]
    )


def _subject(args: Any, kwargs: Any) -> Any:
    """The tensor that an op would write to. `nn.init` passes it by name."""
    return args[0] if args else (kwargs or {}).get("tensor")


class _FrozenView(Tensor):
    """A slice or other view of a dequantized weight. A write to it would be lost, so it raises."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        first, kwargs = _subject(args, kwargs), kwargs or {}
        if (isinstance(first, cls) and _writes(name)) or isinstance(kwargs.get("out"), cls):
            raise MixpassError(FROZEN)
        with torch_private.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
        return _frozen(result) if isinstance(first, cls) and name in VIEWS else result


def _frozen(views: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda view: view.as_subclass(_FrozenView), views)


class PackedTensor(Tensor):
    """Has the plain weight's shape and dtype. `F.linear` reads the codes in place; other ops dequantize them."""

    packed: Packed | Offloaded
    backend: str
    low_rank: tuple[LowRank, ...]
    _is_hf_initialized = True

    def __new__(
        cls, packed: Packed | Offloaded, dtype: torch.dtype, backend: str, low_rank: tuple[LowRank, ...] = ()
    ) -> Any:
        self = torch_private.make_wrapper_subclass(cls, packed.shape, dtype=dtype, device=packed.codes.device)
        self.packed, self.backend, self.low_rank = packed, backend, low_rank
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({list(self.shape)}, {self.packed.format})"

    def dequantized(self) -> Tensor:
        plain = _dequantized(self.packed, self.dtype, self.backend)
        return sum((term.left @ term.right * term.scale for term in self.low_rank), plain)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, first = function.__name__, kwargs or {}, _subject(args, kwargs)
        name = function.__self__.__name__ if name == "__get__" else name
        if function is F.linear and isinstance(args[1], cls) and args[1].ndim == 2:
            return _linear(*args, **kwargs)
        if isinstance(first, cls):
            if name in METADATA:
                with torch_private.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if name in ("data", "detach") or (name == "requires_grad_" and args[1:] == (False,)):
                return first
            if name == "__set__" and function.__self__.__name__ == "requires_grad" and not args[1]:
                return None  # PEFT restores the flag when it adds a second adapter.
            if function is torch.baddbmm and kwargs.get("beta", 1) == 1:
                added = LowRank(args[1], args[2], kwargs.get("alpha", 1))
                return cls(first.packed, first.dtype, first.backend, (*first.low_rank, added))
            if name == "__getitem__" and first.ndim == 3 and isinstance(args[1], int) and not first.low_rank:
                return cls(first.packed.expert(args[1]), first.dtype, first.backend)
            if _writes(name):
                raise MixpassError(FROZEN)
        if isinstance(kwargs.get("out"), cls):
            raise MixpassError(FROZEN)
        args, kwargs = pytree.tree_map_only(cls, cls.dequantized, (args, kwargs))
        result = function(*args, **kwargs)
        return _frozen(result) if isinstance(first, cls) and name in VIEWS and first.backend != TRACED else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(function, types, args, kwargs)


@functools.cache
def _kernels(backend: str, device: torch.device) -> str:
    return "reference" if backend == TRACED else choose_backend(backend, device)


def _dequantized(weight: Packed | Offloaded, dtype: torch.dtype, backend: str) -> Tensor:
    return ops.dequantize(
        weight.codes, weight.scales, str(weight.format), dtype, _kernels(backend, weight.codes.device)
    )


class _PackedMatmul(torch.autograd.Function):
    """x [T, in] times a packed matrix, or times each row's expert. Only x gets a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Packed | Offloaded, experts: Tensor | None, backend: str) -> Tensor:
        ctx.saved = weight, experts, backend
        codes, scales, form, kernels = weight.codes, weight.scales, str(weight.format), _kernels(backend, x.device)
        # The model's own forward is the reference, so it keeps clear of the kernels that round activations to bytes.
        exact = x.float() if kernels == "cpu" else x
        with torch.autocast(x.device.type, enabled=False):
            if experts is None:
                return ops.dense_matmul(exact, [codes], [scales], form, [None], kernels)[0].to(x.dtype)
            return ops.routed_matmul(exact, codes, scales, form, experts, None, kernels).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, experts, backend = ctx.saved
        if experts is None:
            return gradient @ _dequantized(weight, gradient.dtype, backend), None, None, None
        result = gradient.new_empty(len(gradient), weight.shape[-1])
        for expert in experts.unique().tolist():
            routed = experts == expert
            result[routed] = gradient[routed] @ _dequantized(weight.expert(expert), gradient.dtype, backend)
        return result, None, None, None


def _linear(x: Tensor, weight: PackedTensor, bias: Tensor | None = None) -> Tensor:
    if weight.backend == TRACED or isinstance(weight.packed, Offloaded):
        return F.linear(x, weight.dequantized(), bias)
    out = _PackedMatmul.apply(x.reshape(-1, x.shape[-1]), weight.packed, None, weight.backend)
    out = out.view(*x.shape[:-1], weight.shape[0])
    return out if bias is None else out + bias.to(out.dtype)


@dataclass(frozen=True)
class Routed:
    """Stands for packed experts in transformers' batched forward, which computes `bmm(weight[experts], columns)`."""

    weight: PackedTensor
    experts: Any = None

    def __getitem__(self, experts: Tensor) -> "Routed":
        return replace(self, experts=experts)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.bmm or not isinstance(args[0], cls):
            return NotImplemented
        weight, experts, columns = args[0].weight, args[0].experts, args[1]
        if weight.backend == TRACED:
            return torch.bmm(weight.dequantized()[experts], columns)
        out = _PackedMatmul.apply(columns[..., 0], weight.packed, experts.long(), weight.backend)[..., None]
        for left, right, scale in weight.low_rank:
            out = out + torch.bmm(left[experts], torch.bmm(right[experts], columns)) * scale
        return out
