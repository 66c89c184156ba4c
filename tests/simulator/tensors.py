"""Real CUDA tensors over host memory: each of ATen's CUDA kernels is replaced by its CPU kernel.

They have the CUDA dispatch key and no mode or subclass, so tracing and Inductor treat them as they do a GPU's.
"""

import functools
import warnings

import torch
from torch.utils import _pytree as pytree
from torch.utils._device import _device_constructors

from tests.simulator import device

CUDA, CPU, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
METADATA_ONLY = {"_unsafe_view", "set_", "is_pinned", "_pin_memory", "lift_fresh", "is_same_size"}
BLAS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_library = torch.library.Library("aten", "IMPL")


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def on_host(item):
    """A CPU view of a CUDA tensor's memory."""
    if isinstance(item, torch.Tensor) and item.is_cuda:
        place = item.untyped_storage().host, item.storage_offset(), item.shape, item.stride()
        return torch.empty(0, dtype=item.dtype, device=CPU).set_(*place)
    return CPU if isinstance(item, torch.device) and item.type == "cuda" else item


def _on_device(tensor):
    host = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), CUDA, host.nbytes())
    storage.host = host
    device.allocated(storage)
    memory = {"nbytes": host.nbytes(), "data_ptr": host.data_ptr(), "storage_offset": tensor.storage_offset()}
    layout = {"size": tensor.shape, "stride": tensor.stride(), "dtype": tensor.dtype, "device": CUDA}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(memory | layout, storage)


def _like(item, place):
    if isinstance(item, torch.Tensor):
        return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=place)
    return place if isinstance(item, torch.device) else item


def is_pinned(tensor, *_):
    return hasattr(tensor.untyped_storage(), "pinned")


def _pin(tensor):
    device.refuse_in_capture("pinned memory is allocated")
    tensor.untyped_storage().pinned = True
    return tensor


def _copy_kind(name, args, kwargs):
    """A copy between host and device waits, unless it is non-blocking and the host's memory is pinned."""
    source = args[1] if name == "copy_" else args[0]
    to_device = args[0].is_cuda if name == "copy_" else (kwargs.get("device") or CUDA).type == "cuda"
    if not isinstance(source, torch.Tensor) or source.is_cuda == to_device:
        return "kernel"
    pinned = is_pinned(source) if to_device else name == "_to_copy" or is_pinned(args[0])
    if not (pinned and (kwargs.pop("non_blocking", False) or args[2:] == (True,))):
        device.wait(name)
    return "copy"


def _waits(op, name, args, kwargs):
    if name.lstrip("_").startswith("index") and isinstance(args[1], list | tuple):
        return any(index.dtype == torch.bool or index.is_cpu for index in _tensors(args[1]))
    sized_by_data = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    return sized_by_data or torch.Tag.data_dependent_output in op.tags


def _kernel(op, *args, **kwargs):
    name, kind, tensors = op.overloadpacket.__name__, "kernel", _tensors((args, kwargs))
    stays, shaped_like = (
        (kwargs.get("device") or CUDA).type == "cuda",
        name.endswith("_like") or name.startswith("new_"),
    )
    if name in ("copy_", "_to_copy"):
        kind = _copy_kind(name, args, kwargs)
    elif _waits(op, name, args, kwargs):
        device.wait(name)
    elif not shaped_like and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if name in BLAS:
        device.use_blas()
    if torch.Tag.nondeterministic_seeded in op.tags and device.generator_is_capturing > bool(
        device.this_thread.capture
    ):
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
    kwargs.pop("pin_memory", None)
    host_args, host_kwargs = pytree.tree_map(on_host, (args, kwargs))
    work, used = functools.partial(op, *host_args, **host_kwargs), [] if shaped_like else tensors
    if "empty" in name:
        result = work()
        if not device.this_thread.capture:
            device.poison(result.untyped_storage())
    elif written := _written(op, args, kwargs):
        device.enqueue(kind, name, work, used)
        for own, host in zip(written, _written(op, host_args, host_kwargs), strict=True):
            if isinstance(own, torch.Tensor) and own.shape != host.shape:  # an `out` that was resized
                own.data = _on_device(host)
        return None if not op._schema.returns else written[0] if len(written) == 1 else tuple(written)
    elif device.this_thread.capture:
        meta_args, meta_kwargs = pytree.tree_map(lambda item: _like(item, META), (args, kwargs))
        result = pytree.tree_map(lambda item: _like(item, CPU), op(*meta_args, **meta_kwargs))
        device.enqueue(kind, name, functools.partial(_into, _tensors(result), work), used)
    else:
        result = device.enqueue(kind, name, work, used)
    return pytree.tree_map_only(torch.Tensor, _on_device, result) if stays else result


def _written(op, args, kwargs):
    declared = enumerate(op._schema.arguments)
    return [args[at] if at < len(args) else kwargs[each.name] for at, each in declared if each.is_write]


def _into(places, work):
    for place, result in zip(places, _tensors(work()), strict=True):
        place.copy_(result)


def install():
    torch._C._ensureCUDADeviceGuardSet()
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is replaced.
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, full = qualified.partition("::")
            if namespace != "aten" or torch._C._dispatch_has_kernel_for_dispatch_key(
                qualified, "CompositeImplicitAutograd"
            ):
                continue
            name, _, overload = full.partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not (op.is_view or torch.Tag.inplace_view in op.tags or name in METADATA_ONLY):
                _library.impl(op, functools.partial(_kernel, op), "CUDA", allow_override=True)

    def empty(*args, pin_memory=False, real=torch.empty, **kwargs):
        return _pin(real(*args, **kwargs)) if pin_memory else real(*args, **kwargs)

    _device_constructors()  # torch lists them once, and `with torch.device(...)` must know the real `empty`.
    torch.empty, torch.Tensor.is_pinned, torch.Tensor.record_stream = empty, is_pinned, lambda *_: None
    torch.Tensor.pin_memory = lambda tensor: tensor if is_pinned(tensor) else _pin(tensor.clone())
