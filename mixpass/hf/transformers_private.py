"""Every private name of transformers that mixpass uses, and the few of accelerate and PEFT. See `torch_private`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from mixpass.torch_private import on_demand, resolve

NEEDED_FOR = {
    "mixpass.load": [
        "transformers.core_model_loading:WeightConverter",
        "transformers.core_model_loading:WeightRenaming",
        "transformers.core_model_loading:dot_natural_key",
        "transformers.core_model_loading:rename_source_key",
    ],
    "checking a dequantized FP8 model": ["transformers.conversion_mapping:get_model_conversion_mapping"],
    "a model with packed experts": ["transformers.integrations.moe:batched_mm_experts_forward"],
    "a model with transformers' FP8 modules": [
        "transformers.integrations.finegrained_fp8:FP8Experts",
        "transformers.integrations.finegrained_fp8:FP8Linear",
    ],
    "true_block_sizes": [
        "transformers.integrations.finegrained_fp8:Fp8Dequantize",
        "transformers.integrations.finegrained_fp8:Fp8Dequantize._dequantize_one",
    ],
    "generate_batch": [
        "transformers.generation.continuous_batching.requests:GenerationOutput",
        "transformers.generation.continuous_batching.requests:RequestStatus",
    ],
    "checking a chat template": ["transformers.utils.chat_template_utils:_get_template_variables"],
}
__getattr__ = on_demand(NEEDED_FOR, globals())

# accelerate keeps its hook on a module, and the forward that the hook wraps, under these names.
HOOK, UNHOOKED_FORWARD = "_hf_hook", "_old_forward"
FULL_PRECISION_FORWARD = "_original_forward"  # where it keeps the forward that its mixed precision wraps
# On a layer of PEFT's: whether its adapters are off, and the method that parametrizes a bare parameter for a forward.
ADAPTERS_DISABLED, ACTIVATE_LORA = "_disable_adapters", "_activate_lora"
# The `kernels` package notes on a module where its kernel came from, and keeps there the functions that it may swap.
KERNEL_REPOSITORY, KERNEL_FUNCTIONS = "_kernel_repo", "_kernel_funcs"
# What transformers notes on a module or a config, with no effect on the traced forward.
NOTES = {"_gradient_checkpointing_func", "_experts_implementation_internal", "_name_or_path", "_kernels_mode"}
NOTES |= {"_require_grads_hook", "_require_grads_hooks", "_output_capturing_hooks_installed"}
pad_token_tensor = attrgetter("_pad_token_tensor")  # of a prepared generation config
modules_kept_in_fp32 = attrgetter("_keep_in_fp32_modules_strict")  # of a model: their names, or None
attention_implementation = attrgetter("_attn_implementation")  # of a config


def use_traceable_code(config: Any) -> None:
    """Picks, among transformers' equivalent implementations, those that are plain tensor operations."""
    config._experts_implementation_internal = "batched_mm"
    if config._attn_implementation != "sdpa":
        config._attn_implementation_internal = "eager"


def saves_only_adapters(model: Any) -> bool:
    """Whether the model has had an adapter added through transformers, which then saves nothing else."""
    return getattr(model, "_hf_peft_config_loaded", False)


def commit_of(config: Any) -> str | None:
    """The commit on the Hub that a config was loaded from."""
    return getattr(config, "_commit_hash", None)


def weight_conversions(model: Any) -> list[Any]:
    """The renamings and converters that loading used, and that saving reverses."""
    return getattr(model, "_weight_conversions", None) or []


def parallel_plans(model: Any) -> list[dict[str, str]]:
    """The model's plans for tensor and expert parallelism, to be changed in place."""
    return list(filter(None, (model._tp_plan, getattr(model, "_ep_plan", None))))


def unmark_quantized(model: Any) -> None:
    """Removes what `from_pretrained` sets on any model that it loads with a quantizer."""
    del model.hf_quantizer, model.quantization_method, model.is_quantized, model.config.quantization_config
    for module in model.modules():
        if "config" in vars(module):
            vars(module.config).pop("_is_quantized", None)


def _method_of(owner: Any, name: str, feature: str) -> Any:
    resolve(f"transformers:GenerationMixin.{name}", feature)
    return getattr(owner, name)


def _method(name: str, feature: str = "a request's settings") -> Callable[..., Any]:
    """Calls a private method of `GenerationMixin` on the model that is passed first, whose class may override it."""
    return lambda model, *args, **kwargs: _method_of(model, name, feature)(*args, **kwargs)


prepare_generation_config = _method("_prepare_generation_config")
prepare_special_tokens = _method("_prepare_special_tokens")
prepare_generated_length = _method("_prepare_generated_length")
validate_generated_length = _method("_validate_generated_length")
get_logits_processor = _method("_get_logits_processor")
get_stopping_criteria = _method("_get_stopping_criteria")
get_candidate_generator = _method("_get_candidate_generator", "speculative decoding")


def overrides(base: type, around_loop: Callable[[Any], Any], around_processors: Callable[[Any], Any]) -> dict[str, Any]:
    """A subclass's members: the decoding loops of `generate` and the method that builds its processors, wrapped."""
    wrappers = dict.fromkeys(["_sample", "_assisted_decoding", "_beam_search"], around_loop)
    wrappers["_get_logits_processor"] = around_processors
    return {name: wrap(_method_of(base, name, "generate")) for name, wrap in wrappers.items()}
