"""A GPU of fake tensors, which have shapes and devices but no data. It needs no card, and notes what crosses over."""

import copy
import inspect
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from triton.runtime.interpreter import InterpretedFunction

from mixpass.compiler import programs
from mixpass.kernels.gpu import linear
from mixpass.kernels.gpu.settings import H100
from mixpass.ops import warm_up
from mixpass.runtime.execution import runner, transfer

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten
COPIES = aten._to_copy.default, aten.copy_.default


class FakeCuda(FakeTensorMode):
    """Tensors on the CPU stay real, and all that comes back from the GPU is zero.

    An op whose shape depends on data raises, as does one that mixes devices. mixpass's own ops run their real bodies,
    down to the launch of each Triton kernel.
    """

    def __init__(self, monkeypatch):
        super().__init__(allow_non_fake_inputs=True)
        self.events = Counter()
        self.kernels = set()  # each that Triton would compile
        monkeypatch.setattr(FakeTensor, "data_ptr", lambda tensor: tensor.storage_offset() * tensor.itemsize)
        monkeypatch.setattr(torch.cuda, "device_of", lambda tensor: nullcontext())
        for name in "decode", "prefill", "index_scores", "linear":
            monkeypatch.setattr(f"mixpass.kernels.gpu.{name}.gpu_of", lambda device: H100)
        for kind in triton.JITFunction, InterpretedFunction:
            monkeypatch.setattr(kind, "run", lambda kernel, *arguments, **_: self._launch(kernel, arguments))
        monkeypatch.setattr(
            transfer, "packed", lambda arrays, _, real=transfer.packed: real(arrays, torch.device("cpu"))
        )
        card = SimpleNamespace(name="H100", major=9, minor=0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        # These look at values, once for each model or call.
        monkeypatch.setattr(warm_up, "_require", lambda *_: None)
        monkeypatch.setattr(runner, "probe", lambda runner: None)
        monkeypatch.setattr("mixpass.hf.version.Version.checksum", lambda *_: [])
        monkeypatch.setattr(
            programs, "rewrite", lambda *given, real=programs.rewrite, **named: self._trace(real, given, named)
        )
        warm_up.attention.cache_clear()
        warm_up.indexer.cache_clear()
        warm_up.checked_weights.clear()
        linear.compiled.clear()

    def moved(self, model):
        tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        with self:
            fakes = {key: tensor.detach().to(CUDA) for key, tensor in tensors.items()}
        return copy.deepcopy(model, fakes)

    def _trace(self, rewrite, given, named):
        """The tracer has fake modes of its own, and makes only its example outside them."""

        def zeros(*sizes, real=torch.zeros, **options):
            with nullcontext() if torch._guards.active_fake_mode() else self:
                return real(*sizes, **options)

        with unset_fake_temporarily(), patch.object(torch, "zeros", zeros):
            return rewrite(*given, **named)

    def _launch(self, kernel, arguments):
        parameters = inspect.signature(kernel.fn).parameters.values()
        tensors = [each for each in pytree.tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        assert all(tensor.is_cuda for tensor in tensors)
        constants = [
            each for each, at in zip(arguments, parameters, strict=True) if at.annotation is triton.language.constexpr
        ]
        self.kernels.add((kernel.fn.__name__, *constants, *(tensor.dtype for tensor in tensors)))

    def dispatch(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket is aten.to:  # Inside an op's body it comes whole.
            with self:
                return func.decompose(*args, **kwargs)
        tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        fake = [isinstance(tensor, FakeTensor) for tensor in tensors]
        target = torch.device(kwargs.get("device") or ("cuda" if fake[:1] == [True] else "cpu")).type
        if target == "cpu" and not any(fake):
            with no_dispatch():
                return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default or (func is COPIES[0] and target == "cpu"):
            self.events["waits"] += 1
            with no_dispatch():
                zeros = torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
            return zeros if func in COPIES else zeros.item()
        if any(not is_fake and tensor.ndim for is_fake, tensor in zip(fake, tensors, strict=True)):
            self.events["copies"] += 1
            self.events["waits"] += not (kwargs.get("non_blocking") or (func is COPIES[1] and args[2:] == (True,)))
        if func.namespace == "mixpass":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        return super().dispatch(func, types, args, kwargs)
