"""Triton's launches: the real frontend compiles each kernel, and ttsem executes the IR that it made.

ttsem raises for an access outside a tensor, for a race between programs, and for a result that is undefined.
"""

import functools
import math

import numpy as np
import torch
from torch.utils import _pytree as pytree
from triton.runtime.jit import JITFunction
from ttsem import harness, mlir, ops

from tests.simulator import device, ptx
from tests.simulator.tensors import on_host

compiled = {}  # the IR of each kernel's specializations
loaded = set()  # the specializations that have been launched


def _inline_asm(known, interpreter, op, args):
    text = ops._norm_asm(ops._attr(op, "asm_string", ""))
    if "prmt.b32" not in text:
        return known(interpreter, op, args)
    codes, outputs = np.ascontiguousarray(args[0]), str(ops._attr(op, "constraints", "")).count("=")
    assert codes.itemsize == 1 and ops._int_attr(op, "packed_element") == 4
    words = ptx.execute(text, codes.reshape(-1).view(ptx.Word), outputs)
    return [words.view(ops.to_numpy(op.result_types[0])).reshape(codes.shape)]


def _specialization(kernel, args, kwargs):
    return kernel, repr(harness._specialize(kernel, args, kwargs, harness._frontend_target())[1:]), repr(kwargs)


def _ir(stage, record, _, target):
    """ttsem itself would compile at every launch, and go on through LLVM and ptxas."""
    if (key := _specialization(record.fn, record.args, record.kwargs)) not in compiled:
        compiled[key] = mlir.to_generic(harness._stage_text(record, stage, target), None)
    return compiled[key]


def _binder(make, kept, signature, parameters, backend):
    if id(parameters) not in kept:
        kept[id(parameters)] = parameters, make(signature, parameters, backend)
    return kept[id(parameters)][1]


def _launch(execute, kernel, *args, grid, warmup, **kwargs):
    name = kernel.__name__
    tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    if not all(tensor.is_cuda for tensor in tensors):
        raise ValueError(f"Pointer argument cannot be accessed from Triton (cpu tensor?), in {name}")
    args = pytree.tree_map_only(torch.Tensor, on_host, args)
    if name.startswith("triton_"):  # Inductor compiles its kernels once for all sizes.
        for parameter in kernel.params:
            parameter.do_not_specialize = not parameter.is_constexpr
    if (key := _specialization(kernel, args, kwargs)) not in loaded:
        device.refuse_in_capture(f"{name} is compiled and loaded")
        loaded.add(key)
    if callable(grid) or math.prod(grid):
        work = functools.partial(execute, kernel, *args, grid=grid, warmup=warmup, **kwargs)
        device.enqueue("kernel", name, (lambda: None) if device.dry else work, tensors)


def install(stage):
    """Call it inside ttsem's session."""
    mlir.enable_generic_printing()
    mlir.parse = functools.lru_cache(256)(mlir.parse)
    ops.OPS["tt.elementwise_inline_asm"] = functools.partial(_inline_asm, ops.OPS["tt.elementwise_inline_asm"])
    harness.ir_for_launch = functools.partial(_ir, stage)
    harness.create_function_from_signature = functools.partial(_binder, harness.create_function_from_signature, {})
    execute = JITFunction.run
    JITFunction.run = lambda *args, **kwargs: _launch(execute, *args, **kwargs)
