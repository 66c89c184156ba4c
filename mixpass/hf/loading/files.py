"""Keeps a loaded model independent of its files: what it holds is copied, and what it reads later is checked."""

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import OffloadedWeightsLoader
from torch import nn

from mixpass.errors import MixpassError
from mixpass.hf.packed.modules import frozen_paths
from mixpass.hf.placement import moving_hooks
from mixpass.hf.version import plain_parts

_stamp = operator.attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


class WatchedFile:
    """A file as it is now. A write changes the file's times before its bytes, so a check after a read covers it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._stamp = _stamp(os.stat(path))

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


class _WatchedWeights(OffloadedWeightsLoader):
    """The weights that a `device_map` leaves on disk, where accelerate would read whatever is there by now."""

    def __init__(self, theirs: Any) -> None:
        vars(self).update(vars(theirs))
        self.files = {
            key: WatchedFile(entry.get("safetensors_file") or os.path.join(self.save_folder, f"{key}.dat"))
            for key, entry in self.index.items()
            if key not in self.state_dict
        }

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
