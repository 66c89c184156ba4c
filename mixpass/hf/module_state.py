"""What a module's forward changes on the module itself."""

from typing import Any

import torch
from torch import Tensor, nn

from mixpass.hf.fingerprint import UNTRACED, Walk, forward_hooks
from mixpass.hf.notes import SMALL
from mixpass.torch_private import buffers_of, parameters_of

Entry = tuple[list[Any], list[Tensor]]


def _entries(module: nn.Module) -> dict[tuple[str, str], Entry]:
    modules, entries = dict(module.named_modules()), dict[tuple[str, str], Entry]()
    walk = Walk(modules, any_tensors=True)
    for path, each in modules.items():
        own = {name: item for name, item in vars(each).items() if name not in UNTRACED}
        addresses = {name: item.data_ptr() for name, item in parameters_of(each).items() if item is not None}
        code = {"__class__": type(each), "forward hooks": forward_hooks(each)}
        for name, item in (own | buffers_of(each) | addresses | code).items():
            walk.values, walk.tensors = [], []
            walk.add(item)
            entries[path, name] = walk.values, [x.clone() for x in walk.tensors if x.numel() <= SMALL and not x.is_meta]
    return entries


def _same(old: Entry, new: Entry) -> bool:
    """A GPU's sums may differ in their last bits from run to run."""

    def close(x: Tensor, y: Tensor) -> bool:
        if x.itemsize == 1:  # torch has no arithmetic for fp8.
            return torch.equal(x.view(torch.uint8), y.view(torch.uint8))
        return torch.allclose(x, y, 1e-5 if x.is_floating_point() else 0, 0, equal_nan=True)

    return old[0] == new[0] and all(map(close, old[1], new[1]))


class ModuleState:
    """The attributes and buffers of a module and its children, by value, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._entries = module, _entries(module)

    def changed(self) -> list[tuple[str, str]]:
        """The path of the child and the name of each attribute that has changed since."""
        old = self._entries
        return [key for key, entry in _entries(self._module).items() if key not in old or not _same(old[key], entry)]
