"""CUDA devices for a machine with none. Their tensors compute on the CPU, and refuse to meet another device's."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
TAKE_HOST_TENSORS = {aten.copy_, aten.index, aten.index_put_}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device=None, requires_grad=False):
        if device is None:  # accelerate makes a new parameter by calling the old one's class
            return torch.nn.Parameter(held, requires_grad)
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{self.held!r} on {self.device}"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = {name: item for name, item in (kwargs or {}).items() if name != "pin_memory"}
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
        if function.overloadpacket in TAKE_HOST_TENSORS:
            devices = {args[0].device} if function is aten.copy_.default else devices - {torch.device("cpu")}
        if len(devices) > 1:
            raise RuntimeError(f"{function} was given tensors on {sorted(map(str, devices))}")
        device = kwargs.get("device") or next(iter(devices), torch.device("cpu"))
        if device.type == "cuda" and "device" in kwargs:
            kwargs["device"], device = torch.device("cpu"), torch.device("cuda", device.index or 0)
        plain_args, plain_kwargs = pytree.tree_map_only(OnGpu, lambda tensor: tensor.held, (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        given = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors if function._schema.is_mutable}

        def wrapped(tensor):
            return given[id(tensor)] if id(tensor) in given else OnGpu(tensor, device)

        return pytree.tree_map_only(torch.Tensor, wrapped, result) if device.type == "cuda" else result


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or set(types) - {OnGpu}
        if tracing:
            return function(*args, **(kwargs or {}))
        return OnGpu.__torch_dispatch__(function, types, args, kwargs)


@contextmanager
def pretend_gpus(free_bytes):
    """`free_bytes` has an entry for each."""
    torch._C._ensureCUDADeviceGuardSet()
    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.cuda._lazy_init"))
        stack.enter_context(mock.patch("torch.cuda.mem_get_info", lambda device: (free_bytes[device.index], 0)))
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        with _Factories():
            yield
