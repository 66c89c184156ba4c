"""The lists, dicts and plain objects in which a module's forward may note things. A copy of it gets its own."""

import copy
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedConfig

from mixpass.hf.wrappers import LIBRARIES, PLAIN_TYPES, Rebinding, package_of

SMALL = 1 << 16  # elements. A counter or a running mean has fewer.
DEPTH = 3  # as in `self.stats.by_layer[0].append(...)`
MAPPINGS, COLLECTIONS = (dict, OrderedDict, defaultdict, Counter), (list, set, deque)
# Where every module keeps its children, its tensors and its hooks.
REGISTRIES = frozenset(name for name, item in vars(nn.Module()).items() if isinstance(item, dict | set))


def _is_plain_object(item: Any) -> bool:
    """Whether all of its state is in its `__dict__`, and it owns nothing that a copy would release."""
    kind = type(item)
    if package_of(kind) in LIBRARIES or isinstance(item, nn.Module | PreTrainedConfig):
        return kind is SimpleNamespace
    has_more = hasattr(kind, "__del__") or getattr(kind, "__slots__", None)
    return kind.__new__ is object.__new__ and hasattr(item, "__dict__") and not has_more


def _members(item: Any) -> Iterable[Any] | None:
    if type(item) in COLLECTIONS:
        return list(item)
    if type(item) is np.ndarray:
        return () if item.size <= SMALL else None
    return item.values() if type(item) in MAPPINGS else vars(item).values() if _is_plain_object(item) else None


def _named_in_code(kinds: set[type]) -> set[int]:
    """The ids of the globals and class attributes around these classes. Code may compare with one by identity."""
    homes = {sys.modules.get(kind.__module__) for kind in kinds if package_of(kind) not in LIBRARIES} - {None}
    named = [item for home in homes for item in vars(home).values()]
    named += [item for kind in named if isinstance(kind, type) for item in vars(kind).values()]
    return set(map(id, named))


def _shallow_copy(item: Any) -> Any:
    if not _is_plain_object(item):
        return copy.copy(item)
    kind: Any = type(item)
    clone = kind.__new__(kind)
    vars(clone).update(vars(item))
    return clone


def copied_notes(modules: Sequence[nn.Module]) -> dict[int, Any]:
    """Shallow copies, by the id of the original."""
    copies: dict[int, Any] = {}
    kinds = set[type](map(type, modules))
    level = [item for module in modules for name, item in vars(module).items() if name not in REGISTRIES]
    for _ in range(DEPTH):
        new = {id(item): item for item in level if type(item) not in PLAIN_TYPES and _members(item) is not None}
        shared = _named_in_code(kinds | set(map(type, new.values()))) | copies.keys()
        new = {key: item for key, item in new.items() if key not in shared}
        copies |= {key: _shallow_copy(item) for key, item in new.items()}
        level = [member for item in new.values() for member in _members(item) or ()]
    return copies


def rebind_members(item: Any, rebound: Rebinding) -> None:
    """Makes one of those copies hold the copies of its members."""
    if type(item) in COLLECTIONS:
        members = list(map(rebound, item))
        item.clear()
        (item.update if type(item) is set else item.extend)(members)
    elif type(item) is not np.ndarray:
        held = item if type(item) in MAPPINGS else vars(item)
        for key in list(held):
            held[rebound(key)] = rebound(held.pop(key))
