"""Every private name of torch that mixpass uses: imports under the feature that needs them, and then attributes.

A name is imported when it is first used. So a release that moves one disables that feature, with an error that says so.
"""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from importlib.metadata import version
from operator import attrgetter
from typing import Any

from packaging.version import Version

from mixpass.errors import ConfigError

NEWEST_TESTED = {"torch": "2.14", "transformers": "5.27"}
NEEDED_FOR = {
    "compiling a model": [
        "torch._dispatch.python:enable_python_dispatcher",
        "torch._export.utils:_compiling_state_context",
        "torch._guards:detect_fake_mode",
        "torch._subclasses:FakeTensor",
        "torch._subclasses:FakeTensorMode",
        "torch._subclasses.functional_tensor:FunctionalTensorMode",
        "torch._subclasses.functional_tensor:dispatch_functionalize",
        "torch.nn.modules.module:_global_forward_hooks",
        "torch.nn.modules.module:_global_forward_pre_hooks",
        "torch.utils._python_dispatch:TorchDispatchMode",
        "torch.utils._python_dispatch:_disable_current_modes",
        "torch.utils._pytree",
    ],
    'Inductor (compiler="eager" does without it)': [
        "torch._functorch.config",
        "torch._inductor:compile",
        "torch._inductor.compile_fx:compile_fx",
        "torch._inductor.compile_fx:compile_fx_inner",
    ],
    "mixpass's torch.compile backend": [
        "torch._inductor:list_mode_options",
        "torch._inductor.custom_graph_pass:CustomGraphPass",
        "torch._inductor.custom_graph_pass:get_hash_for_files",
        "torch._inductor.decomposition:select_decomp_table",
        "torch._ops:OpOverload",
    ],
    "a packed weight": ["torch._C:DisableTorchFunctionSubclass", "torch:Tensor._make_wrapper_subclass"],
    "a sharded model": [
        "torch.distributed._functional_collectives:REDUCE_OP_TO_STR",
        "torch.distributed.distributed_c10d:_resolve_process_group",
        "torch.distributed.tensor._sharding_prop:ShardingPropagator",
        "torch.distributed.tensor._utils:compute_local_shape_and_global_offset",
    ],
}


@functools.cache
def resolve(path: str, feature: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        library = path.replace(":", ".").partition(".")[0]
        raise ConfigError(
            f"{feature} needs {path.replace(':', '.')}, which {library} {version(library)} lacks. mixpass is tested "
            f"with {library} {NEWEST_TESTED[library]}"
        ) from error


def on_demand(needed_for: dict[str, list[str]], namespace: dict[str, Any]) -> Callable[[str], Any]:
    """A module's `__getattr__`. Each path goes by its last part, without the leading underscore."""
    uses = [(path, feature) for feature, paths in needed_for.items() for path in paths]
    by_name = {use[0].replace(":", ".").rpartition(".")[2].lstrip("_"): use for use in uses}

    def look_up(name: str) -> Any:
        if name not in by_name:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return namespace.setdefault(name, resolve(*by_name[name]))

    return look_up


__getattr__ = on_demand(NEEDED_FOR, globals())

# A module's own tensors and children by name. These are the dicts themselves, and an entry may be None.
parameters_of, buffers_of, children_of = map(attrgetter, ("_parameters", "_buffers", "_modules"))
forward_hooks_of = attrgetter("_forward_pre_hooks", "_forward_hooks")  # of a module: both dicts
# What calling a module runs, and what `module.compile()` puts in its place.
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"
version_of = attrgetter("_version")  # of a tensor: it counts the writes in place
is_erased = attrgetter("_erased")  # of a graph's node


def schema_of(target: Any) -> Any:
    """An op's schema, or None for any other target of a graph's node."""
    return getattr(target, "_schema", None)


def local_part(tensor: Any) -> Any:
    """This rank's shard of a distributed tensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def shallow_copy(module: Any, **registries: Any) -> Any:
    """A copy with other `parameters`, `buffers` or `modules`, and without the methods that were bound to the module."""
    clone = object.__new__(type(module))
    kept = {name: item for name, item in vars(module).items() if name not in ("forward", "generate", COMPILED_CALL)}
    vars(clone).update(kept, **{f"_{name}": held for name, held in registries.items()})
    return clone


@functools.cache
def warn_if_untested(library: str) -> None:
    if Version(installed := version(library)).release[:2] > Version(NEWEST_TESTED[library]).release:
        message = f"mixpass is tested with {library} up to {NEWEST_TESTED[library]}, and this is {installed}"
        warnings.warn(f"{message}. `mixpass check MODEL` compares its answers with the model's own.", stacklevel=3)
