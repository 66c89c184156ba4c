"""Loads and compiles the model that a command names."""

import argparse
from contextlib import nullcontext
from typing import Any

import torch
import transformers

import mixpass
from mixpass.chat.inputs import InputProcessor
from mixpass.cli.arguments import draft_settings
from mixpass.cli.flags import LOOKUP_TOKENS
from mixpass.cli.progress import shows_bars, waiting
from mixpass.cli.rows import Rows, check_schema
from mixpass.cli.tokenizer import thinking_settings
from mixpass.hf.loading import pretrained

COMPUTED_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def _placement(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `from_pretrained` for --device-map and its two companions."""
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


def _offloading(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: vars(arguments).get(name) for name in ("offload_experts", "max_expert_memory")}
    return {name: False if setting == "off" else setting for name, setting in given.items() if setting is not None}


def _sharding(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `from_pretrained` that spread a model over all ranks."""
    from transformers.distributed import DistributedConfig

    own = "cuda" if torch.cuda.is_available() else "cpu"
    if _placement(arguments) or arguments.device not in (None, own):
        raise mixpass.ConfigError(f"under torchrun each rank takes its own {own} device: drop --device or --device-map")
    config = pretrained.load_config(arguments.model, arguments.trust_remote_code).get_text_config()
    ranks = torch.distributed.get_world_size()
    heads, splits_heads = config.num_attention_heads, "attn" in str(getattr(config, "base_model_tp_plan", None))
    if splits_heads and heads % ranks:
        raise mixpass.ConfigError(f"{ranks} ranks cannot share {heads} attention heads: use a number that divides them")
    if arguments.replicate_experts or not getattr(config, "base_model_ep_plan", None):
        return {"distributed_config": DistributedConfig(tp_plan="auto")}
    if not hasattr(DistributedConfig, "ep_size"):
        raise mixpass.ConfigError("sharding the experts needs transformers 5.27: upgrade, or give --replicate-experts")
    return {"distributed_config": DistributedConfig(tp_plan="auto", ep_size=ranks)}


def _device(arguments: argparse.Namespace) -> torch.device:
    try:
        device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(0, device=device).device  # an absent device fails here, before any download
    except (RuntimeError, AssertionError) as error:
        raise mixpass.ConfigError(f"cannot load {arguments.model}: {error}") from error


def _load(name: str, arguments: argparse.Namespace, weights: str | None, placement: dict[str, Any]) -> Any:
    if not shows_bars():
        transformers.logging.disable_progress_bar()
    given = vars(arguments)
    trust = given.get("trust_remote_code", False)
    with nullcontext() if shows_bars() else waiting(f"Loading {name}"):
        return pretrained.load_model(
            name, weights, given.get("backend", "auto"), dtype=arguments.dtype, trust_remote_code=trust, **placement
        )


def load_model(arguments: argparse.Namespace) -> Any:
    """Loads the model as `mixpass.load` does, and does not compile it."""
    placement = _sharding(arguments) if "watchdog" in arguments else _placement(arguments)
    placement = placement or {"device_map": _device(arguments)}
    return _load(arguments.model, arguments, vars(arguments).get("weights"), placement | _offloading(arguments))


def compile_model(model: Any, options: dict[str, Any]) -> Any:
    with waiting("Compiling (about a minute the first time; the result is cached)"):
        return mixpass.compile(model, **options)


def _default_drafts(engine: Any) -> dict[str, Any]:
    """Prompt lookup, unless the model's generation config names a drafter, or a setting that rules drafts out."""
    config, most = engine.model.generation_config, min(LOOKUP_TOKENS, engine.batch_max_tokens - 1)
    own = any(getattr(config, name, None) for name in ("prompt_lookup_num_tokens", "use_mtp", "watermarking_config"))
    return {} if own or config.guidance_scale not in (None, 1) or not most else {"prompt_lookup_num_tokens": most}


def start_engine(arguments: argparse.Namespace, options: dict[str, Any], tokenizer: Any, **chat: Any) -> InputProcessor:
    """The chat layer of a command that answers prompts, on its engine. `chat` are its further options."""
    if arguments.replicate_experts and "watchdog" not in arguments:
        raise mixpass.ConfigError("--replicate-experts is for several ranks: start this with torchrun")
    settings, resident = draft_settings(arguments), {"tokenizer": tokenizer}
    if arguments.assistant_model:  # Each rank has all of it.
        assistant = _load(arguments.assistant_model, arguments, None, {"device_map": _device(arguments)})
        settings["assistant_model"] = resident["assistant_model"] = assistant
    engine = compile_model(load_model(arguments), options).engine
    if "watchdog" in arguments:
        if not engine.ranks:
            raise mixpass.ConfigError(f"transformers has no plan to shard {arguments.model}: run it without torchrun")
        engine.elect_leader(resident, arguments.watchdog.give_up)
    if settings:  # A drafter that cannot work is refused now, and one that needs loading is loaded on every rank.
        engine.make_request([0], max_new_tokens=2, max_length=None, stop_strings=None, **settings)
    elif not arguments.no_prompt_lookup:
        settings = _default_drafts(engine)
    return InputProcessor(engine, tokenizer, settings, **chat)


def start_rows(
    arguments: argparse.Namespace, options: dict[str, Any], flags: dict[str, Any], tokenizer: Any, **chat: Any
) -> Rows:
    """Starts the engine of `generate` or `chat`, once the flags that depend on the tokenizer have been checked."""
    flags, raw = flags | thinking_settings(arguments, tokenizer), vars(arguments).get("raw", False)
    if arguments.system and (raw or not tokenizer.chat_template):
        raise mixpass.ConfigError("--system needs a chat template, which the tokenizer lacks or --raw turned off")
    if "response_format" in flags:
        check_schema(flags["response_format"].definition, tokenizer)
    return Rows(start_engine(arguments, options, tokenizer, **chat), flags, raw, arguments.system)
