"""mixpass's quantizer for `from_pretrained`. It plans each weight's format from the files, before any is read."""

import copy
import fnmatch
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mixpass.errors import ConfigError
from mixpass.hf import transformers_private
from mixpass.hf.loading.checkpoint import FLOATS, StoredWeight, declared_blocks, format_of, read_headers, stored_weights
from mixpass.hf.loading.conversion import NOT_SAVED, Conversion, Packer
from mixpass.hf.loading.files import TensorReader
from mixpass.hf.loading.footprint import check_fits, is_sharded, shortfall
from mixpass.hf.loading.offloading import Offloading, StoredExperts
from mixpass.hf.loading.precision import INTEGER_CODES, Precision
from mixpass.hf.loading.unloaded import activation_scales, layer_number, renamer
from mixpass.hf.packed.modules import (
    CODES,
    SCALES,
    PackedModule,
    holds_experts,
    make_offloaded,
    make_packed,
    plain_shapes,
    row_major_state,
)
from mixpass.hf.placement import offloads_experts
from mixpass.hf.transformers_private import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from mixpass.kernels.weights import PLAIN, WeightFormat
from mixpass.ops.backends import load_backend

STACKING = (["MergeModulelist(dim=0)"], ["MergeModulelist(dim=0)", "Concatenate(dim=1)"])

Sources = dict[str, list[list[StoredWeight]]]  # each weight's `Conversion.sources`, by its path


@dataclass(kw_only=True)
class PackingConfig(QuantizationConfigMixin):
    weights: str | None
    stored: dict[str, Any] | None  # the checkpoint's own `quantization_config`
    backend: str
    offload_experts: str | bool = False
    max_expert_memory: int | None = None
    quant_method: str = "mixpass"


def sources_of(model: Any, weights: list[StoredWeight], transforms: list[Any]) -> Sources:
    """Maps the path of each matrix or stack of experts in the model to its `Conversion.sources`."""
    transforms, state = copy.deepcopy(transforms), model.state_dict()
    renamings, converters = (
        [each for each in transforms if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    rename = renamer(transforms)
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, dict[int, list[StoredWeight]]] = defaultdict(lambda: defaultdict(list))
    for weight in sorted(weights, key=lambda weight: dot_natural_key(weight.name)):
        path, pattern = rename_source_key(weight.name, renamings, converters, model.base_model_prefix, state)
        if path not in state or len(weight.data.shape) < 2:
            continue
        if pattern and list(map(repr, by_pattern[pattern].operations)) not in STACKING:
            if weight.scales:
                raise ConfigError(f"{weight.name} is stored packed, and transformers rearranges it as it loads")
            continue
        if not weight.scales and weight.data.dtype not in FLOATS and state[path].is_floating_point():
            raise ConfigError(f"{weight.name} is stored as {weight.data.dtype}, with no scale beside it")
        part = by_pattern[pattern].source_patterns.index(pattern) if pattern else 0
        found[path][part].append(weight.renamed(rename))
    # In the model's order, on which the names in a PEFT adapter for experts depend.
    return {path: [found[path][part] for part in sorted(found[path])] for path in state if path in found}


def _stored_format(path: str, shape: torch.Size, sources: list[list[StoredWeight]], blocks: Any) -> WeightFormat:
    outputs, inputs = shape[-2] // len(sources), shape[-1]
    formats = {format_of(each, outputs, inputs, blocks) for experts in sources for each in experts}
    if len(formats) > 1:
        raise ConfigError(f"the parts of {path} are stored in several formats: {', '.join(sorted(map(str, formats)))}")
    for experts in sources:
        if len(shape) == 3 and sum(math.prod(each.data.shape[:-2]) for each in experts) != shape[0]:
            raise ConfigError(f"the checkpoint does not hold the {shape[0]} experts that its config gives {path}")
    return formats.pop()


def _stored_experts(
    model: Any, sources: Sources, conversions: dict[str, Conversion], kernels: Any
) -> Iterator[StoredExperts]:
    """One for each module of experts whose weights can all be read an expert at a time."""
    shapes = {path: torch.Size(shape) for path, shape in plain_shapes(model).items() if len(shape) == 3}
    reader = TensorReader(
        {h.file for parts in sources.values() for part in parts for each in part for h in each.headers}
    )
    for owner, module in model.named_modules():
        paths = [path for path in shapes if path.rpartition(".")[0] == owner] if holds_experts(module) else []
        if paths and sources.keys() >= set(paths):
            for path in set(paths) - conversions.keys():
                _stored_format(path, shapes[path], sources[path], [])  # It checks the shapes.
            plain = {path: Conversion(sources[path], tuple(shapes[path]), PLAIN, PLAIN, PLAIN) for path in paths}
            dtype = getattr(module, paths[0].rpartition(".")[2]).dtype
            yield StoredExperts({path: conversions.get(path, plain[path]) for path in paths}, dtype, reader, kernels)


def _for_shards(form: WeightFormat, model: Any, path: str, shape: torch.Size) -> WeightFormat:
    """The format with blocks so small that no shard's edge cuts one. Scales are repeated, so no value changes."""
    sharding = getattr(model.config, "distributed_config", None)
    if sharding is None or (sharding.tp_size or 1) == 1:
        return form
    plan = model.tp_plan | (sharding.tp_plan if isinstance(sharding.tp_plan, dict) else {})
    style = next((style for name, style in plan.items() if fnmatch.fnmatchcase(path, f"{name}.weight")), "")
    height, width = (
        math.gcd(block, size, -(size // -sharding.tp_size)) if axis in style else block
        for axis, block, size in zip(("colwise", "rowwise"), form.block, shape[-2:], strict=True)
    )
    return replace(form, block=(height, width))


def _extend_parallel_plans(model: Any) -> None:
    """Applies each sharding rule that names a packed parameter, as those for experts do, to its codes and scales."""
    paths = [path for path, _ in model.named_parameters()]
    for plan in transformers_private.parallel_plans(model):
        for rule in [rule for rule in plan if fnmatch.filter(paths, rule + CODES)]:
            style = plan[rule] if fnmatch.filter(paths, rule) else plan.pop(rule)
            plan |= {rule + CODES: style, rule + SCALES: style}


def _compressed_tensors_config(model: Any, formats: dict[str, WeightFormat]) -> dict[str, Any]:
    """The `quantization_config` to save. The experts' scheme comes first: transformers gives all experts that one."""
    modules = {path: model.get_submodule(path.rpartition(".")[0]) for path in formats}
    of_experts = {form for path, form in formats.items() if holds_experts(modules[path])}
    groups: dict[str, Any] = {}
    for form in sorted(dict(Counter(formats.values()).most_common()), key=lambda form: form not in of_experts):
        own = sorted({path.rpartition(".")[0] for path in formats if formats[path] == form})
        scheme = {"type": "int", "num_bits": 8 // form.per_byte, "symmetric": True, "dynamic": False}
        groups[f"group_{len(groups)}"] = {
            "targets": own if groups else ["Linear"],
            "weights": scheme | {"strategy": "group", "group_size": form.block[1]},
            "format": "pack-quantized",
        }
    matrices = (path for path, weight in model.state_dict().items() if weight.ndim == 2)
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [path.removesuffix(".weight") for path in matrices if path.endswith(".weight")],
    }


@register_quantizer("mixpass")
class PackingQuantizer(HfQuantizer):
    quantization_config: PackingConfig
    is_trainable = True  # through adapters
    _offloading: Offloading | None = None  # until the other weights are loaded
    _activation_scales: Mapping[str, torch.Tensor] = {}  # unused, but the config that is saved promises them
    _origins: Mapping[str, object] = {}  # by path: an object that only the module which was loaded there holds

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """`save_pretrained` calls this first."""
        if transformers_private.saves_only_adapters(model):
            return None, {}
        if offloads_experts(model):
            raise ConfigError(NOT_SAVED)
        self._check_places(model)
        if self.quantization_config.weights and not getattr(model, "peft_config", None):
            self._describe_formats(model)
        layers = model.config.get_text_config().num_hidden_layers
        scales = {key: each for key, each in self._activation_scales.items() if layer_number(key) < layers}
        return scales | row_major_state(model), {}

    def _check_places(self, model: Any) -> None:
        """A packed weight is saved as the one that was loaded at its path, and with that one's activation scales."""
        packers = (each for each in transformers_private.weight_conversions(model) if isinstance(each, Packer))
        loaded = {path: (each.held, each.shape) for packer in packers for path, each in packer.conversions.items()}
        for owner, module in model.named_modules(remove_duplicate=False):
            for name in module.weight_formats if isinstance(module, PackedModule) else ():
                weight, moved = module.packed_weight(name), self._origins.get(owner) is not module.weight_formats
                if loaded.get(f"{owner}.{name}") != (weight.format, weight.shape) or (
                    moved and self._activation_scales
                ):
                    raise ConfigError(
                        f"cannot save {owner}.{name}: it is packed, and has moved since it was loaded. Add or remove "
                        "layers in the plain model, save that, and load it with `weights`"
                    )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if dtype.itemsize == 1 else dtype

    def _process_model_before_weight_loading(self, model: Any, **loading: Any) -> None:
        self._model, self._files, self._device_map = model, loading["checkpoint_files"] or [], loading["device_map"]

    def update_weight_conversions(self, transforms: list[Any], *_: Any) -> list[Any]:
        """transformers calls this on the empty model, before it shards and places it."""
        model, config, self._model = self._model, self.quantization_config, None
        files = [file for file in self._files if file.endswith(".safetensors")]
        if not files and (config.weights or config.stored):
            raise ConfigError("packed weights are read from safetensors files, and this checkpoint has none")
        headers = read_headers(files)
        sources = sources_of(model, stored_weights(headers), transforms)
        conversions = self._plan(model, sources)
        if config.stored and not config.weights:
            self._activation_scales = activation_scales(headers, renamer(transforms))
        self._formats = {path: each.packed for path, each in conversions.items() if each.packed != PLAIN}
        if config.weights and not self._formats:
            raise ConfigError(f'weights="{config.weights}" can pack no weight of this model: no width fits a group')
        for path in self._formats:
            owner, name = path.rsplit(".", 1)
            make_packed(model.get_submodule(owner), name, conversions[path].held, config.backend)
        self._origins = {
            at: each.weight_formats for at, each in model.named_modules() if isinstance(each, PackedModule)
        }
        _extend_parallel_plans(model)
        kernels = functools.partial(load_backend, "reference" if config.backend == "reference" else "cpu")
        self._offloading = self._plan_offloading(model, sources, conversions, kernels)
        offloaded = self._offloading.keys() if self._offloading else {}
        check_fits(model, self._device_map, config.weights)
        return [Packer(conversions, kernels, not config.weights, offloaded), *transforms] if conversions else transforms

    def _plan_offloading(
        self, model: Any, sources: Sources, conversions: dict[str, Conversion], kernels: Any
    ) -> Offloading | None:
        """If experts are to be offloaded, it takes them out of the model, and adds the plain ones to `conversions`."""
        config, device_map = self.quantization_config, self._device_map
        place, most = config.offload_experts, config.max_expert_memory
        lacking = shortfall(model, device_map)
        on_cpu = not isinstance(device_map, str) and set(map(str, (device_map or {}).values())) <= {"cpu", "disk"}
        if not place or (most is None and not lacking and (place == "auto" or (place == "cpu" and on_cpu))):
            return None
        stored = [] if is_sharded(model) else list(_stored_experts(model, sources, conversions, kernels))
        if not stored and (place != "auto" or most):
            why = "it is sharded" if is_sharded(model) else "it has no stacked experts in safetensors files"
            raise ConfigError(f"its experts cannot be offloaded, since {why}")
        paths, reason = {path for each in stored for path in each.conversions}, None
        if place == "auto":
            total = sum(each.count * each.bytes_each for each in stored)
            reason = lacking or (most and total > most and "its experts exceed max_expert_memory") or None
            if not reason or shortfall(model, device_map, {at + end for at in paths for end in ("", CODES, SCALES)}):
                return None
            place = "disk" if on_cpu else "cpu"
        for each in stored:
            conversions |= each.conversions
            for path, conversion in each.conversions.items():
                owner, name = path.rsplit(".", 1)
                make_offloaded(model.get_submodule(owner), name, conversion.shape, config.backend)
        return Offloading(stored, str(place), most, reason)

    def _plan(self, model: Any, sources: Sources) -> dict[str, Conversion]:
        config, conversions = self.quantization_config, {}
        blocks = declared_blocks(config.stored) if config.stored else []
        precision = config.weights and Precision(model, config.weights, model.config.dtype)
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        for path, parts in sources.items():
            module, weight = model.get_submodule(path.rpartition(".")[0]), model.get_parameter_or_buffer(path)
            multiplied = holds_experts(module) if weight.ndim == 3 else isinstance(module, nn.Linear)
            if not ((precision and multiplied) or any(each.scales for experts in parts for each in experts)):
                continue
            packed = stored = _stored_format(path, weight.shape, parts, blocks)
            padded = parts[0][0].data.dtype == "I32" and weight.shape[-1] % (4 * stored.per_byte)
            if precision:
                packed = self._repacked(stored, precision.format_for(path, module, weight), weight.shape[-1])
            if not multiplied or padded or path in tied:
                packed = PLAIN  # It is looked up or read whole, so it is dequantized as it loads.
            held = (
                packed if packed == PLAIN else replace(_for_shards(packed, model, path, weight.shape), parts=len(parts))
            )
            if (stored, packed) != (PLAIN, PLAIN):
                conversions[path] = Conversion(parts, tuple(weight.shape), stored, packed, held)
        return conversions

    def _repacked(self, stored: WeightFormat, wanted: WeightFormat, inputs: int) -> WeightFormat:
        """The format to convert to. Integer codes that are small enough and can be saved are not rounded twice."""
        if stored.codes == "e2m1":
            raise ConfigError(
                "its experts are stored in FP4, and could only lose by another rounding: leave out `weights`"
            )
        savable = stored.codes in INTEGER_CODES.values() and stored.block[0] == 1 and inputs % stored.block[1] == 0
        return stored if savable and stored.per_byte >= wanted.per_byte else wanted

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        offloading, self._offloading = self._offloading, None
        if offloading:
            offloading.allocate(model)
            model.offloaded_layers = offloading.layers  # They last as long as the model.
        if self._formats:
            self._describe_formats(model)
        else:
            transformers_private.unmark_quantized(model)

    def _describe_formats(self, model: Any) -> None:
        """Sets the `quantization_config` to save. A module may have become plain since, as a resized head has."""
        config, held = self.quantization_config, dict(model.named_parameters())
        formats = {path: form for path, form in self._formats.items() if path + CODES in held}
        model.config.quantization_config = (
            _compressed_tensors_config(model, formats) if config.weights else config.stored
        )
