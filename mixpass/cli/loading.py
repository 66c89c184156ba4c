"""Loads and compiles the model that a command names."""

import argparse
from typing import Any

import torch

import mixpass
from mixpass.cli.progress import waiting
from mixpass.cli.tokenizer import load_tokenizer as load_tokenizer
from mixpass.hf.loading import pretrained

COMPUTED_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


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
    """As `mixpass.load` does before it compiles."""
    given, placement = vars(arguments), _placement(arguments)
    try:
        device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)  # an absent device fails here, before any download
    except (RuntimeError, AssertionError) as error:
        raise mixpass.ConfigError(f"cannot load {arguments.model}: {error}") from error
    return pretrained.load_model(
        arguments.model,
        given.get("weights"),
        given.get("backend", "auto"),
        dtype=arguments.dtype,
        trust_remote_code=given.get("trust_remote_code", False),
        **placement or {"device_map": device},
    )


def compile_model(model: Any, options: dict[str, Any]) -> Any:
    with waiting("Compiling (about a minute the first time; the result is cached)"):
        return mixpass.compile(model, **options)
