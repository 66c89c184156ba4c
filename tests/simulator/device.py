"""The simulated GPU's queue of work, and its graphs.

Work runs at once and in order, unless this thread is capturing. A capture runs nothing. It keeps each launch with its
addresses and host values, and owns none of the memory that was allocated outside it.
"""

import threading
import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef


class Event(NamedTuple):
    kind: str  # "kernel", "copy", "graph", "wait" or "capture"
    name: str
    in_graph: bool = False


class _Thread(threading.local):
    def __init__(self):
        self.capture, self.stream, self.has_blas = None, None, False


this_thread = _Thread()
_logs = []
_blas_workspaces = {}  # by stream, the pool that each came from
dry = False  # Triton's kernels are then logged but not run, and unwritten memory holds zeros.
generator_is_capturing = False  # torch leaves it so after a capture that failed


@contextmanager
def logged():
    """Gives the list of the events inside."""
    _logs.append(events := [])
    try:
        yield events
    finally:
        _logs.pop()


def _note(*event):
    for events in _logs:
        events.append(Event(*event))


def poison(host_storage):
    """Memory that nothing wrote is all ones: NaN, or -1."""
    host_storage.fill_(0 if dry else 255)


def allocated(storage):
    if this_thread.capture:
        this_thread.capture.allocations[storage.data_ptr()] = StorageWeakRef(storage), storage.host


def refuse_in_capture(what):
    if this_thread.capture:
        this_thread.capture.invalidated = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")


def wait(name):
    refuse_in_capture(f"{name} waits for the device")
    _note("wait", name)


def use_blas():
    """Each thread makes a handle. Each stream has a workspace, until any graph that was captured on it is freed."""
    if not this_thread.has_blas:
        refuse_in_capture("cuBLAS is not set up")
        this_thread.has_blas = True
    graph = this_thread.capture
    pool = _blas_workspaces.setdefault(this_thread.stream, graph.pool if graph else Pool())
    if graph:
        graph.borrowed.append(("cuBLAS", _PoolRef(pool)))


class _PoolRef(weakref.ref):
    def expired(self):
        return self() is None


def enqueue(kind, name, work, tensors):
    """`work` holds host views of `tensors`, which stand for their addresses."""
    if not (graph := this_thread.capture):
        _note(kind, name)
        return work()
    graph.launches.append((kind, name, work))
    for storage in (tensor.untyped_storage() for tensor in tensors):
        if storage.nbytes() and storage.data_ptr() not in graph.allocations:
            graph.borrowed.append((name, StorageWeakRef(storage)))


class Stream:
    cuda_stream = 0

    def __init__(self, *_, **__):
        pass

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return event or StreamEvent()

    def synchronize(self):
        wait("synchronize")


class StreamEvent:
    def __init__(self, *_, **__):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        wait("synchronize")


DEFAULT_STREAM = Stream()


@contextmanager
def on_stream(stream):
    before, this_thread.stream = this_thread.stream, None if stream is DEFAULT_STREAM else stream
    try:
        yield
    finally:
        this_thread.stream = before


class Pool:
    def __init__(self):
        self.results = []  # for each capture, the allocations that outlived it


class Graph:
    """`torch.cuda.CUDAGraph`. A replay spoils all memory that a real allocator could have given to its temporaries."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        global generator_is_capturing
        refuse_in_capture("a second capture")
        if this_thread.stream is None:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self.launches, self.borrowed, self.allocations, self.invalidated = [], [], {}, False
        self.pool, this_thread.capture, generator_is_capturing = pool or Pool(), self, True
        _note("capture", "")

    def capture_end(self):
        global generator_is_capturing
        this_thread.capture = None
        if self.invalidated:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        generator_is_capturing = False
        weakref.finalize(self, _blas_workspaces.pop, this_thread.stream, None)
        self.pool.results.append([each for each in self.allocations.values() if not each[0].expired()])
        self._number = len(self.pool.results)
        for _, host in self.pool.results[-1]:
            poison(host)

    def replay(self):
        refuse_in_capture("a replay")
        _note("graph", "")
        for name, storage in self.borrowed:
            if storage.expired():
                raise RuntimeError(
                    f"CUDA error: an illegal memory access: {name} in a graph uses memory that was freed"
                )
        later = [each for results in self.pool.results[self._number :] for each in results]
        for _, host in *self.allocations.values(), *later:
            poison(host)
        with torch.no_grad():
            for kind, name, work in self.launches:
                _note(kind, name, True)
                work()
