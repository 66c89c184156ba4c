"""Loads a checkpoint as it was released, into the class that transformers has for it."""

import json
import os
import weakref
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from mixpass.config import WEIGHTS
from mixpass.errors import ConfigError, loading
from mixpass.hf.loading.checkpoint import declared_blocks
from mixpass.hf.loading.files import detach_from_files
from mixpass.hf.loading.offloading import checked_options
from mixpass.hf.loading.quantizer import PackingConfig
from mixpass.hf.loading.releases import built_in_class, follow_yarn_apply_scale, without_attention_kernels
from mixpass.hf.loading.unloaded import find_prediction_layer
from mixpass.hf.transformers_private import attention_implementation

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# These libraries' checkpoints hold tensor subclasses, which transformers loads and the compiler can trace.
LEFT_TO_TRANSFORMERS = ("torchao",)
SHOWN_KEYS = 3
# Each model's Hub keywords, for loading its prediction layer. They stay off the model so that no pickle holds a token.
FOUND_BY: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _check_folder(name: str | os.PathLike[str], subfolder: str) -> None:
    """Refuses what transformers would not: it takes a mistyped path for a Hub name, and skips damaged JSON."""
    folder = Path(name, subfolder)
    if not folder.is_dir() and (Path(name).exists() or not isinstance(name, str) or name.startswith((".", "/", "~"))):
        raise ConfigError(f"{folder} is not a folder")
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise ConfigError("it is an adapter: load its base model, and give that to PeftModel.from_pretrained")
    for file in folder / "generation_config.json", *folder.glob("*.index.json"):
        try:
            json.loads(file.read_bytes() if file.exists() else "{}")
        except ValueError as error:
            raise ConfigError(f"{file.name} is cut short or damaged: download it again. {error}") from error


def _class_and_config(name: str | os.PathLike[str], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class and config. Keywords that name a field of the config are moved from `keywords` into it."""
    hub = {key: keywords[key] for key in HUB_KEYWORDS if key in keywords}
    _check_folder(name, hub.get("subfolder") or "")
    config: Any = keywords.pop("config", None) or name
    source = config
    given = isinstance(config, PreTrainedConfig)
    fields = config.to_dict() if given else PreTrainedConfig.get_config_dict(config, **hub)[0]
    if not fields:
        raise ConfigError("it has no config.json")
    # The checkpoint's own class, since image-text models and a few others are unknown to the auto class.
    built_in = built_in_class(fields)
    if given:
        config = type(config).from_dict(fields, attn_implementation=attention_implementation(config))
    elif built_in and fields.get("model_type") == built_in.config_class.model_type:
        config = built_in.config_class.from_dict(without_attention_kernels(fields))
    elif built_in and fields.get("model_type") not in CONFIG_MAPPING:  # as Kimi-K2 has DeepSeek-V3's
        own = {key: fields[key] for key in fields.keys() - {"model_type", "auto_map"}}
        config = built_in.config_class.from_dict(without_attention_kernels(own))
    elif built_in:
        config = built_in.config_class.from_pretrained(config, **hub)
    else:
        config = AutoConfig.from_pretrained(config, trust_remote_code=keywords["trust_remote_code"], **hub)
    if not given:
        follow_yarn_apply_scale(config, source, hub)
    for key in [
        key for key in keywords if key not in ("dtype", "torch_dtype", "quantization_config") and hasattr(config, key)
    ]:
        setattr(config, key, keywords.pop(key))
    return built_in or AutoModelForCausalLM, config


def _use_packing(
    config: Any, weights: str | None, backend: str, keywords: dict[str, Any], place: Any, most: Any
) -> None:
    holders = [each for each in (config, config.get_text_config()) if getattr(each, "quantization_config", None)]
    stored = dict(holders[0].quantization_config) if holders else None
    if keywords.get("quantization_config") or (stored or {}).get("quant_method") in LEFT_TO_TRANSFORMERS:
        if weights or most or place in ("cpu", "disk"):
            option = "`weights`" if weights else "offloading experts"
            raise ConfigError(f"{option} cannot be combined with another library's quantization_config")
        return
    if stored:
        declared_blocks(stored)  # An unknown format fails here, before its weights are downloaded.
    for holder in holders:
        vars(holder).pop("quantization_config", None)
    backend = backend if backend == "reference" else "auto"
    keywords["quantization_config"] = PackingConfig(
        weights=weights, stored=stored, backend=backend, offload_experts=place, max_expert_memory=most
    )


def load_config(name: str | os.PathLike[str], trust_remote_code: bool = False) -> Any:
    with loading(name):
        return _class_and_config(name, {"trust_remote_code": trust_remote_code})[1]


@torch.inference_mode(False)  # torch counts no writes to a tensor that is made in that mode.
def load_model(name: str | os.PathLike[str], weights: str | None = None, backend: str = "auto", **keywords: Any) -> Any:
    """The transformers model, not yet compiled. `keywords` are those of `load`, and `model_class`."""
    if weights not in (None, *WEIGHTS):
        raise ConfigError(f"weights must be one of {', '.join(map(repr, WEIGHTS))} or None, not {weights!r}")
    dtype = keywords.get("dtype") or keywords.get("torch_dtype")
    if getattr(getattr(torch, str(dtype).removeprefix("torch."), None), "itemsize", None) == 1:
        raise ConfigError(
            f'dtype is that of the activations, and cannot be {dtype}: pack with weights="int8" or "int4"'
        )
    if keywords.pop("output_loading_info", False):
        raise ConfigError("output_loading_info is not taken: a weight that is missing is an error")
    offloading = checked_options(keywords.pop("offload_experts", "auto"), keywords.pop("max_expert_memory", None))
    keywords.setdefault("trust_remote_code", False)
    # transformers would fetch kernels from the Hub for a GPU, which fails offline. Compiled steps never call them.
    keywords.setdefault("use_kernels", bool(keywords.get("kernel_config")))
    model_class = keywords.pop("model_class", None)
    with loading(name):
        loader, config = _class_and_config(name, keywords)
        loader = model_class or loader
        _use_packing(config, weights, backend, keywords, *offloading)
        model, loaded = loader.from_pretrained(name, config=config, output_loading_info=True, **keywords)
    if missing := sorted(loaded["missing_keys"]):
        more = f" and {len(missing) - SHOWN_KEYS} more" if len(missing) > SHOWN_KEYS else ""
        raise ConfigError(f"cannot load {name}: its files lack {', '.join(missing[:SHOWN_KEYS])}{more}")
    FOUND_BY[model] = {key: keywords[key] for key in keywords.keys() & {*HUB_KEYWORDS, "variant"} - {"force_download"}}
    detach_from_files(model)
    if model_class is None:
        model.prediction_layer_files = find_prediction_layer(model, **FOUND_BY[model])
    return model
