"""Loads and compiles the model that a command names."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import mixpass
from mixpass.cli.progress import waiting
from mixpass.cli.tokenizer import load_tokenizer as load_tokenizer
from mixpass.fp8_weights import true_block_sizes

COMPUTED_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise mixpass.ConfigError(f"cannot load {what}: {error}") from error


def _placement(arguments: argparse.Namespace) -> dict[str, Any]:
    """accelerate's keywords of `from_pretrained`."""
    device_map, limits, folder = (vars(arguments).get(name) for name in ("device_map", "max_memory", "offload_folder"))
    if limits and device_map not in COMPUTED_MAPS:
        raise mixpass.ConfigError(f"--max-memory needs --device-map to be one of {', '.join(COMPUTED_MAPS)}")
    if limits and len(dict(limits)) < len(limits):
        raise mixpass.ConfigError("--max-memory names a device twice")
    if device_map is None:
        if folder:
            raise mixpass.ConfigError("--offload-folder needs --device-map")
        return {}
    return {"device_map": device_map, "max_memory": dict(limits) if limits else None, "offload_folder": folder}


def load_model(arguments: argparse.Namespace) -> Any:
    placement = _placement(arguments)
    with _loading(arguments.model), true_block_sizes():
        device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)  # an absent device fails here, before any download
        config = AutoConfig.from_pretrained(arguments.model, trust_remote_code=False)
        # The checkpoint's own class, since image-text models and a few others are unknown to the auto class.
        loader = getattr(transformers, (config.architectures or [""])[0], AutoModelForCausalLM)
        model = loader.from_pretrained(arguments.model, dtype=arguments.dtype, trust_remote_code=False, **placement)
        return model if placement else model.to(device)


def compile_model(model: Any, options: dict[str, Any]) -> Any:
    with waiting("Compiling (about a minute the first time; the result is cached)"):
        return mixpass.compile(model, **options)
