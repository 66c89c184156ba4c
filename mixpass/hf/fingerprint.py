"""Everything that decides which Python a module runs, and on which numbers, as one value that can be compared.

What cannot be looked into is equal only to itself. `docs/compiler.md` lists the little that is not seen.
"""

import argparse
import dataclasses
import functools
import gc
import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from mixpass import torch_private
from mixpass.hf.rope import is_cached_by_rope
from mixpass.hf.transformers_private import HOOK, NOTES, UNHOOKED_FORWARD
from mixpass.hf.wrappers import LIBRARIES, PLAIN_TYPES, closed_over, code_of, globals_read_by, names_in, package_of
from mixpass.torch_private import CALL, COMPILED_CALL, buffers_of, children_of, forward_hooks_of, parameters_of

# transformers adds these for optional outputs, and whenever checkpointing is turned on, as TRL does after each rollout.
IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
# Attributes that do not change the traced forward, or that are described in a way of their own.
UNTRACED = {"generation_config", "use_cache", "gradient_checkpointing", "architectures", CALL, COMPILED_CALL, *NOTES}
UNTRACED |= {"rope_deltas"}  # An image-text model notes there how far the last call's images moved the positions.
UNTRACED |= vars(nn.Module()).keys()
MOST_SETTINGS = 1024  # A variable with more members is data, and only its replacement is seen.
# These classes' methods call a forward, load or save, and are no part of the forward itself.
BASES = frozenset({*PreTrainedModel.__mro__, *GenerationMixin.__mro__})


def forward_hooks(module: nn.Module) -> list[Any]:
    """The module's forward hooks and pre-hooks that may change what it computes."""
    hooks = (hook for held in forward_hooks_of(module) for hook in held.values())
    return [hook for hook in hooks if not (isinstance(hook, FunctionType) and hook.__name__ in IDLE_HOOKS)]


def global_hooks() -> list[Any]:
    """The forward hooks on every module, less torch's own, with which its profilers only observe."""
    hooks = (*torch_private.global_forward_pre_hooks.values(), *torch_private.global_forward_hooks.values())
    return [hook for hook in hooks if package_of(hook) != "torch"]


def _is_library_scope(scope: dict[str, Any]) -> bool:
    return str(scope.get("__name__")).partition(".")[0] in LIBRARIES


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    values: tuple[Any, ...]
    held: list[Any] = dataclasses.field(compare=False)  # kept alive, so that no other object takes their ids


class Walk:
    """Collects a fingerprint's `values`, and notes where it read them, for a version's guards.

    `modules` are recorded by their paths. With `any_tensors`, two tensors are alike if their shapes and types are.
    """

    def __init__(self, modules: Mapping[str, nn.Module], any_tensors: bool) -> None:
        self.values: list[Any] = []
        self.held: list[Any] = []
        self.containers: list[Any] = []
        self.readers: list[Callable[[], Any]] = []  # for what lies in no container of its own
        self.tensors: list[Tensor] = []  # other than parameters and buffers
        self.names: list[tuple[str, ...]] = []  # that the code met so far can read
        self.only_libraries = True  # whether all of that code belongs to `LIBRARIES`
        self._any_tensors = any_tensors
        self._seen: dict[int, Any] = {id(module): path for path, module in reversed([*modules.items()])}
        self._code: set[Any] = set()

    def module(self, module: nn.Module, skipped: Iterable[str] = ()) -> None:
        state, (before, after) = vars(module), forward_hooks_of(module)
        self.containers += module, state, children_of(module), parameters_of(module), buffers_of(module), before, after
        self.values.append(tuple(children_of(module)))
        self._class(type(module))
        if before or after:
            for hook in forward_hooks(module):
                self.values.append(hook in before.values())
                self.add(hook)
        if "rope_type" in state:
            skipped = [*skipped, *(name for name in state if is_cached_by_rope(module, name))]
        self.attributes(state, UNTRACED.union(skipped) if skipped else UNTRACED)

    def attributes(self, state: Mapping[str, Any], skipped: Any = ()) -> None:
        values = self.values
        for name, item in list(state.items()):
            if name not in skipped:
                if type(item) in PLAIN_TYPES:
                    values += name, item
                else:
                    values.append(name)
                    self.add(item)

    def add(self, item: Any) -> None:
        if type(item) in PLAIN_TYPES:
            self.values.append(item)
        elif id(item) in self._seen:
            self.values.append((Ellipsis, self._seen[id(item)]))
        elif isinstance(item, torch.dtype):
            self.values.append(str(item).removeprefix("torch."))  # as `save_pretrained` leaves it in the config
        elif isinstance(item, torch.device | range | complex):
            self.values.append(item)
        elif isinstance(item, np.generic | np.ndarray) and not item.dtype.hasobject:
            self.values += item.dtype.str, item.shape, item.tobytes()
            self.readers.append(item.tobytes)
        elif isinstance(item, Tensor):
            self.values += item.shape, item.dtype, self._any_tensors or self._itself(item)
            self.tensors.append(item)
        else:
            if not isinstance(item, tuple):  # Python may or may not make equal tuples one object.
                self._seen[id(item)] = len(self._seen)
            self.held.append(item)
            self._contents(item)

    def _itself(self, item: Any) -> int:
        self.held.append(item)
        return id(item)

    def _all(self, kind: type, items: Iterable[Any]) -> None:
        items = tuple(items)
        self.values += kind, len(items)
        for item in items:
            self.add(item)

    def _contents(self, item: Any) -> None:
        kind = type(item)
        if isinstance(item, dict | list | tuple | set | frozenset | deque):
            self.containers.append(item)
            self._all(kind, [*item, *item.values()] if isinstance(item, dict) else item)
        elif isinstance(item, np.ndarray):
            self._all(kind, [item.shape, *item.flat])
        elif isinstance(item, FunctionType):
            self._function(item)
        elif isinstance(item, MethodType):
            self._all(kind, [item.__func__, item.__self__])
        elif isinstance(item, functools.partial):
            self._all(kind, [item.func, item.args, item.keywords])
        elif isinstance(item, type):
            self._class(item)
        elif isinstance(item, nn.Module):
            self.module(item)
            self._all(kind, [children_of(item), parameters_of(item), buffers_of(item)])
        elif isinstance(item, PreTrainedConfig | SimpleNamespace | argparse.Namespace):
            self.values.append(kind)
            self.containers.append(vars(item))
            self.attributes(vars(item), UNTRACED if isinstance(item, PreTrainedConfig) else ())
        elif package_of(kind) not in LIBRARIES and kind.__new__ is object.__new__:  # Its state is all in Python.
            self._class(kind)
            self.containers += getattr(item, "__dict__", None), item  # The object itself holds its slots.
            self.add(object.__getstate__(item))
        elif dataclasses.is_dataclass(item) and item.__dataclass_params__.frozen:  # type: ignore[union-attr]
            self._all(kind, [getattr(item, field.name) for field in dataclasses.fields(item) if field.compare])
        else:
            self.values.append(id(item))
            self.only_libraries &= package_of(kind) in LIBRARIES

    def _class(self, kind: type) -> None:
        self.values.append(kind)
        if kind in self._code:
            return
        self._code.add(kind)
        for base in kind.__mro__:
            if base not in BASES:
                self.only_libraries &= package_of(base) in LIBRARIES
                self.containers += gc.get_referents(vars(base))  # the dict behind the proxy
                for name, member in list(vars(base).items()):
                    member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                    if isinstance(member, FunctionType):
                        if name != "__init__":
                            self._function(member)
                    elif not (name.startswith("_") or isinstance(member, type)):
                        self.attributes({name: member})

    def _function(self, function: FunctionType) -> None:
        """Adds a function and those that it calls by name, since a patch of a library often replaces one of them."""
        self.values.append(code_of(function) if function.__closure__ else function)
        if function in self._code:
            return
        self._code.add(function)
        self.values.append(function.__code__)
        self.names.append(names_in(function.__code__))
        scope = function.__globals__
        self.only_libraries &= _is_library_scope(scope)
        called = [name for name in self.names[-1] if callable(scope.get(name))]
        if called:
            self.readers.append(functools.partial(operator.itemgetter(*called), scope))
        for each in map(scope.__getitem__, called):
            if type(each) is FunctionType and (each.__globals__ is scope or not _is_library_scope(each.__globals__)):
                self._function(each)
            elif isinstance(each, nn.Module):  # transformers makes one of a function that a kernel may replace.
                self._class(type(each))
            else:
                self.values.append(self._itself(each))
        for each in closed_over(function) if function.__closure__ else ():
            if type(each := each.__func__ if type(each) is MethodType else each) is FunctionType:
                self._function(each)
        if not _is_library_scope(scope):
            self._variables(function)

    def _variables(self, function: FunctionType) -> None:
        """Adds the globals and closed-over variables that a user's function reads, such as a steering strength."""
        scope = function.__globals__
        names = [name for name in globals_read_by(function.__code__) if name in scope and not callable(scope[name])]
        if names:
            self.readers.append(functools.partial(operator.itemgetter(*names), scope))
        self.containers += function.__closure__ or ()
        for each in (*map(scope.__getitem__, names), *closed_over(function)):
            held = each if isinstance(each, dict | list | tuple) else getattr(each, "__dict__", None)
            if type(each) in PLAIN_TYPES:
                self.values.append(each)
            elif callable(each):
                continue
            elif held is None or isinstance(each, ModuleType | Tensor) or len(held) > MOST_SETTINGS:
                self.values.append(self._itself(each))
            else:  # Only its plain members, since the rest may be what a hook has recorded.
                self.containers.append(held)
                members = held.items() if isinstance(held, dict) else enumerate(held)
                self.values += [(key, item) for key, item in members if type(item) in PLAIN_TYPES]


def walk_model(modules: Mapping[str, nn.Module]) -> Walk:
    """`modules` are by path. Parameters and buffers are left to the caller."""
    walk, (root, *others) = Walk(modules, any_tensors=False), modules.values()
    walk.module(root, skipped=vars(root).keys() - {"forward", UNHOOKED_FORWARD, HOOK, "config"})
    for module in others:
        walk.module(module)
    # Trainers and other libraries leave notes on the root. Only those that some code can read are part of the model.
    walk.attributes(vars(root), UNTRACED | vars(root).keys() - set().union(*walk.names))
    walk.values += map(id, global_hooks())
    walk.containers += torch_private.global_forward_pre_hooks, torch_private.global_forward_hooks
    return walk


def of_layer_call(layer: nn.Module, arguments: Any) -> Fingerprint:
    """Equal for calls that run the same Python at every length, each on its own weights and inputs."""
    modules = dict(layer.named_modules(remove_duplicate=False))
    walk = Walk(modules, any_tensors=True)
    for module in modules.values():
        walk.module(module, skipped=["layer_idx"])
        walk.attributes(parameters_of(module) | buffers_of(module))
    walk.add(arguments)
    # The libraries use a layer's number to find its cache, and to look up settings that hold at every length.
    if not walk.only_libraries:
        walk.add([vars(module).get("layer_idx") for module in modules.values()])
    return Fingerprint(tuple(walk.values), walk.held)
