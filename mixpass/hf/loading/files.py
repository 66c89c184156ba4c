"""Keeps a loaded model independent of its files: what it holds is copied, and what it reads later is checked."""

import errno
import functools
import operator
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import OffloadedWeightsLoader
from torch import Tensor, nn

from mixpass.errors import MixpassError
from mixpass.hf.loading.checkpoint import DTYPES, Header
from mixpass.hf.packed.layout import HUGE_PAGE, on_huge_pages
from mixpass.hf.packed.modules import frozen_paths
from mixpass.hf.placement import moving_hooks
from mixpass.hf.version import plain_parts

SECTOR = 4096  # A direct read's offset, length and address are multiples of it.
READERS = 3

_stamp = operator.attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


class WatchedFile:
    """A file as it is now. A write changes the file's times before its bytes, so a check after a read covers it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._stamp = _stamp(os.stat(path))
        self._direct = getattr(os, "O_DIRECT", 0)

    @property
    def changed(self) -> bool:
        try:
            return bool(_stamp(os.stat(self.path)) != self._stamp)
        except FileNotFoundError:
            return True

    def check(self) -> None:
        if self.changed:
            what = "has changed" if os.path.exists(self.path) else "has been removed"
            raise MixpassError(f"{self.path} {what} since the model that reads it was loaded: load the model again")

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        self.check()
        try:
            yield
        finally:
            self.check()

    def _read_into(self, buffer: memoryview, offset: int, least: int) -> None:
        descriptor, done = os.open(self.path, os.O_RDONLY | self._direct), 0
        try:
            while done < least:
                if not (count := os.preadv(descriptor, [buffer[done:]], offset + done)):
                    raise OSError(errno.EIO, "the file ends early", self.path)
                done += count
        finally:
            os.close(descriptor)

    def read_into(self, buffer: memoryview, offset: int, least: int) -> None:
        """Bypasses the page cache where it can, which is faster and keeps no second copy of what the caller caches."""
        with self.unchanged():
            try:
                self._read_into(buffer, offset, least)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct = 0  # The file system has no direct reads.
                self._read_into(buffer, offset, least)


@functools.cache
def _readers(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(READERS, "mixpass-reader")


class TensorReader:
    """Reads tensors on other threads. A buffer is used again once its tensor is freed, since new pages are slow."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files = {name: WatchedFile(name) for name in files}
        self._spare: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def _buffer(self, length: int) -> Tensor:
        unit = SECTOR if length < HUGE_PAGE else HUGE_PAGE
        spare = self._spare[room := -((length + SECTOR) // -unit) * unit]
        try:
            memory = spare.pop()
        except IndexError:
            memory = on_huge_pages(torch.empty(room, dtype=torch.uint8, device="meta"))
        aligned = memory.numpy()[-memory.data_ptr() % SECTOR :][:length]
        weakref.finalize(aligned, spare.append, memory)
        return torch.from_numpy(aligned)

    def _read(self, header: Header) -> Tensor:
        start, dtype = header.offset % SECTOR, DTYPES[header.dtype]
        buffer = self._buffer(-((stop := start + header.nbytes) // -SECTOR) * SECTOR)
        self._files[header.file].read_into(buffer.numpy().data, header.offset - start, stop)
        return (
            (buffer[start:stop].clone() if start % dtype.itemsize else buffer[start:stop])
            .view(dtype)
            .view(header.shape)
        )

    def submit(self, header: Header) -> Future[Tensor]:
        return _readers(os.getpid()).submit(self._read, header)


class _WatchedWeights(OffloadedWeightsLoader):
    """The weights that a `device_map` leaves on disk, where accelerate would read whatever is there by now."""

    save_folder: Any

    def __init__(self, theirs: Any) -> None:
        super().__init__(theirs.state_dict, theirs.save_folder, theirs.index, theirs.device)
        self.files = {
            key: WatchedFile(entry.get("safetensors_file") or os.path.join(self.save_folder, f"{key}.dat"))
            for key, entry in self.index.items()
            if key not in self.state_dict
        }
        # The file that is read must be the one that is watched, even after a change of the working directory.
        self.save_folder = self.save_folder and os.path.abspath(self.save_folder)
        for key, file in self.files.items():
            if self.index[key].get("safetensors_file"):
                self.index[key]["safetensors_file"] = file.path

    def __getitem__(self, key: str) -> Any:
        if key not in self.files:
            return super().__getitem__(key)
        with self.files[key].unchanged():
            return super().__getitem__(key).clone()


def detach_from_files(model: nn.Module) -> None:
    """transformers leaves a weight mapped from its file wherever it needs no conversion."""
    modules = dict(model.named_modules(remove_duplicate=False))
    frozen, loaders = frozen_paths(modules), dict[int, _WatchedWeights]()
    tensors = [each for path, each in model.state_dict(keep_vars=True).items() if path not in frozen]
    for hook in (hook for module in modules.values() for hook in moving_hooks(module)):
        if isinstance(theirs := getattr(hook.weights_map, "dataset", None), OffloadedWeightsLoader):
            if id(theirs.index) not in loaders:
                loaders[id(theirs.index)] = _WatchedWeights(theirs)
                tensors += theirs.state_dict.values()
            hook.weights_map.dataset = loaders[id(theirs.index)]
    for part in (part for tensor in tensors for part in plain_parts(tensor)):
        if part.is_cpu and not part.untyped_storage().resizable():
            part.data = part.data.clone()
