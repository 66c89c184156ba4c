"""Makes `torch.cuda` answer as a GPU would, for the rest of the process."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from ttsem import sanitize

from mixpass.kernels.gpu.settings import TARGETS
from tests.simulator import device, launches, tensors

FREE_BYTES = 16 << 20  # ttsem copies all that a launch is given, so a cache of the default size must be small.


class _DeviceGuard(nullcontext):
    def __init__(self, *_):
        super().__init__()


class _Generator(torch.Generator):
    """The CPU's, on any device."""

    def __new__(cls, device=None):
        return torch._C.Generator.__new__(cls)

    def __init__(self, device=None):
        pass


def _nothing(*_, **__):
    pass


def _properties(gpu):
    return SimpleNamespace(
        name=f"simulated sm_{gpu.capability}",
        gcnArchName="",
        major=gpu.capability // 10,
        minor=gpu.capability % 10,
        multi_processor_count=gpu.processors,
        total_memory=80 << 30,
        shared_memory_per_block_optin=gpu.shared_bytes,
        shared_memory_per_block=48 << 10,
        shared_memory_per_multiprocessor=gpu.shared_bytes + 1024,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        L2_cache_size=50 << 20,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
        clock_rate=1980000,
    )


def _answer_for_cuda(properties):
    answers = {
        "_lazy_init": _nothing,
        "set_device": _nothing,
        "set_rng_state": _nothing,
        "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
        "device": _DeviceGuard,
        "device_of": _DeviceGuard,
        "_DeviceGuard": _DeviceGuard,
        "get_device_properties": lambda device=None: properties,
        "_get_device_properties": lambda device: properties,
        "is_bf16_supported": lambda *_, **__: True,
        "mem_get_info": lambda *_: (FREE_BYTES, properties.total_memory),
        "memory_reserved": lambda *_: 0,
        "memory_allocated": lambda *_: 0,
        "synchronize": lambda *_: device.wait("synchronize"),
        "empty_cache": lambda: device.refuse_in_capture("memory is freed"),
        "current_blas_handle": device.use_blas,
        "Stream": device.Stream,
        "Event": device.StreamEvent,
        "stream": device.on_stream,
        "current_stream": lambda *_: device.this_thread.stream or device.DEFAULT_STREAM,
        "CUDAGraph": device.Graph,
        "graph_pool_handle": device.Pool,
        "is_current_stream_capturing": lambda: bool(device.this_thread.capture),
    }
    vars(torch.cuda).update(answers)
    torch._C._cuda_getCurrentRawStream, torch.Generator = lambda *_: 0, _Generator
    for kind in "flash", "mem_efficient", "cudnn":  # These have no CPU kernels. Only transformers would call them.
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)


def _answer_for_inductor():
    sanitize.inductor_names()
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device=tensors.CUDA
    )
    benchmarker.benchmark_gpu = lambda *_, **__: 1.0  # Inductor times a matmul to decide whether to pad it.


@contextmanager
def simulated(capability=90, stage="ttir"):
    """Gives ttsem's session, which counts launches. The process is of no other use afterwards."""
    tensors.install()
    with sanitize.session(capability, cuda_is_cpu=False) as session:
        launches.install(stage)
        _answer_for_cuda(_properties(TARGETS[capability]))
        _answer_for_inductor()
        yield session
