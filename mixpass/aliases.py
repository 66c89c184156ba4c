"""Earlier import paths and names, which keep working. New code should use the ones that they point to."""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# All paths are inside `mixpass`. An old module is the very same object as its new one.
MODULES = {
    "accuracy": "runtime.accuracy",
    "adapters": "hf.adapters",
    "addressing": "ops.addressing",
    "backends": "ops.backends",
    "cache": "ops.cache",
    "compiler.capture": "compiler.trace.capture",
    "compiler.collectives": "compiler.trace.collectives",
    "compiler.fuse_attention": "compiler.passes.fuse_attention",
    "compiler.fuse_linears": "compiler.passes.fuse_linears",
    "compiler.host_calls": "compiler.trace.host_calls",
    "compiler.likeness": "compiler.trace.identical_layers",
    "compiler.lower": "compiler.lowering.lower",
    "compiler.lower_complex": "compiler.canonical.lower_complex",
    "compiler.normalize": "compiler.canonical.normalize",
    "compiler.out_of_place": "compiler.trace.out_of_place",
    "compiler.page_attention": "compiler.passes.page_attention",
    "compiler.page_groups": "compiler.passes.page_groups",
    "compiler.page_indexer": "compiler.passes.page_indexer",
    "compiler.partition": "compiler.lowering.partition",
    "compiler.place": "compiler.lowering.place",
    "compiler.positions": "compiler.passes.positions",
    "compiler.recompose_softmax": "compiler.canonical.recompose_softmax",
    "compiler.respell_attention": "compiler.canonical.canonicalize_attention",
    "compiler.route_linears": "compiler.passes.route_linears",
    "compiler.sketch": "compiler.canonical.canonical_copy",
    "compiler.skip_idle_rows": "compiler.passes.skip_idle_rows",
    "compiler.stamp_layers": "compiler.trace.copy_layers",
    "compiler.trim_logits": "compiler.passes.trim_logits",
    "demo_model": "hf.demo_model",
    "forward": "generation.forward",
    "fp8_weights": "hf.fp8_weights",
    "model": "hf.model",
    "placement": "hf.placement",
    "plan": "ops.plan",
    "ranks": "hf.ranks",
    "recurrent": "hf.recurrent",
    "rope": "hf.rope",
    "runtime.batch": "runtime.execution.batch",
    "runtime.collector": "runtime.execution.collector",
    "runtime.graphs": "runtime.execution.graphs",
    "runtime.inputs": "runtime.execution.inputs",
    "runtime.memory": "runtime.execution.memory",
    "runtime.probe": "runtime.execution.probe",
    "runtime.runner": "runtime.execution.runner",
    "runtime.transfer": "runtime.execution.transfer",
    "sparse_ops": "ops.sparse",
    "split": "ops.split",
    "stateless": "ops.stateless",
    "warm_up": "ops.warm_up",
    "wrappers": "hf.wrappers",
}
# By today's module: the names that it has lost, and where each is now.
NAMES = {
    "compiler.canonical.canonical_copy": {"Sketch": ":CanonicalCopy"},
    "compiler.canonical.canonicalize_attention": {"respell_attention": ":canonicalize_attention"},
    "compiler.lowering.lower": {"compile_piece": ":compile_subgraph"},
    "compiler.lowering.partition": {
        "Piece": ":Subgraph",
        "BETWEEN_PIECES": "compiler.step_ops:STEP_OPS",
        "runs_between_pieces": "compiler.step_ops:sees_whole_step",
    },
    "compiler.lowering.place": dict.fromkeys(["is_stored", "use_stand_ins"], "compiler.trace.stand_ins"),
    "compiler.passes.skip_idle_rows": {"routed_linear_unless": "ops"},
    "compiler.trace.collectives": {"check_collectives": "compiler.passes.prove"},
    "compiler.trace.copy_layers": {"stamp_layer": ":copy_layer"},
    "compiler.trace.host_calls": {"bind_host_calls": "compiler.passes.bind_host_calls"},
    "compiler.trace.identical_layers": {"Survey": ":ShapeOnlyTrace"},
    "generation.forward": {"Row": "runtime.scoring:TokenSpan"},
    "generation.rows": {
        "Call": ":GenerateCall",
        "Column": ":NextTokens",
        "Rows": ":RowDecoder",
        "FreeRows": ":FreeRunningRows",
    },
    "hf.adapters": {"STATE": "aliases:ADAPTER_STATE"},
    "hf.model": {"PLAIN": "hf.wrappers", "PLAIN_TYPES": "hf.wrappers", "UNTRACED": "hf.fingerprint"},
    "kernels.gpu.settings": {"Settings": ":LaunchSettings"},
    "runtime.engine": {"CPU_SPARE_BYTES": "runtime.queue", "LARGE_BATCH": "runtime.step"},
    "runtime.sampler": {"Row": ":LogitsRow"},
    "runtime.settings": {"Settings": ":SamplingSettings"},
    "serving.choice": {"Piece": ":Delta"},
    "serving.metrics": {"Metrics": ":ServerMetrics"},
    "serving.text": {"BYTE_OF_SYMBOL": "hf.spellings", "Spellings": "hf.spellings"},
    "serving.worker": {"Call": ":ApiCall"},
}
# Constants that nothing in the package reads any more.
ADAPTER_STATE = ("peft_config", "active_adapter", "_adapters_disabled", "_hf_peft_config_loaded")


def _lost_name(module: str, name: str) -> Any:
    if name not in NAMES[module]:
        raise AttributeError(f"module 'mixpass.{module}' has no attribute {name!r}")
    home, _, renamed = NAMES[module][name].partition(":")
    return pkgutil.resolve_name(f"mixpass.{home or module}:{renamed or name}")


class AliasImporter:
    """For `sys.meta_path`. It finds and loads the old modules, and gives today's their lost names."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package == "mixpass" and inner in MODULES:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if package != "mixpass" or inner not in NAMES or not (spec := PathFinder.find_spec(name, path)):
            return None
        module = ModuleType(name)
        vars(module)["__getattr__"] = lambda lost: _lost_name(inner, lost)
        vars(spec.loader)["create_module"] = lambda _: module
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """`import` returns whatever is left in `sys.modules`."""
        new = MODULES[module.__name__.removeprefix("mixpass.")]
        sys.modules[module.__name__] = importlib.import_module(f"mixpass.{new}")
