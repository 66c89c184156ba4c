"""A batch job's identity: everything but its rows that shapes its answers. `--resume` goes on only under the same."""

import argparse
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from mixpass.cli.arguments import compile_options, parse
from mixpass.config import Options
from mixpass.errors import loading
from mixpass.hf.tokenizer import VOCABULARY_FILES

# Every flag that is not listed here is part of the identity, so a new one cannot be forgotten.
NOT_FLAGS = {"command", "watchdog"}
BY_CONTENT = {"model", "tokenizer", "chat_template", "prompts", "file", "encoding"}
OUTPUT = {"output", "resume", "json"}
# These change an answer by rounding at most, and a job that ran out of memory must be free to change them.
SPEED = {"device", "device_map", "max_memory", "offload_folder", "offload_experts", "max_expert_memory"}
SPEED |= {"replicate_experts", "backend", "compiler", "cuda_graphs", "cpu_graphs", "assume_frozen_weights"}
SPEED |= {"split_decode_attn", "enable_prefill_decode_mixed", "batch_max_tokens", "max_running_requests", "page_size"}
SPEED |= {"prefill_interval", "max_step_seconds", "max_cache_tokens", "enable_prefix_caching"}
SPEED |= {"prompt_lookup_num_tokens", "no_prompt_lookup", "use_mtp", "assistant_model", "num_draft_tokens"}

TOKENIZER_FILES = [*VOCABULARY_FILES, "tiktoken.model", "merges.txt", "added_tokens.json"]
TOKENIZER_FILES += ["tokenizer_config.json", "special_tokens_map.json"]
CONFIG_FILES = ("config.json", "generation_config.json", "params.json", "adapter_config.json")
LONGEST_SHOWN = 40  # characters of a flag's value. A longer one is stored as its digest.


def digest(item: Any) -> str:
    return hashlib.sha256(json.dumps(item, default=str).encode()).hexdigest()[:16]


def _find(name: str, file: str) -> str | None:
    found: str | None = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return found


def _sha256(name: str, file: str) -> str | None:
    if (found := _find(name, file)) is None:
        return None
    path = Path(found).resolve()
    if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
        return path.name  # The Hub's cache names a large file by its SHA-256.
    with path.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _files_digest(name: str, files: Iterable[str]) -> str:
    """Of the contents alone, so a checkpoint may be moved or copied."""
    with loading(name), ThreadPoolExecutor() as pool:
        return digest(list(filter(None, pool.map(lambda file: _sha256(name, file), files))))


def _weight_files(name: str) -> list[str]:
    """The files that `from_pretrained` reads, in its order of preference."""
    with loading(name):
        config = _find(name, "config.json")
        named = config and json.loads(Path(config).read_bytes()).get("transformers_weights")
        for file in (
            named,
            SAFE_WEIGHTS_NAME,
            f"{SAFE_WEIGHTS_NAME}.index.json",
            WEIGHTS_NAME,
            f"{WEIGHTS_NAME}.index.json",
        ):
            if found := file and _find(name, file):
                is_index = file.endswith(".index.json")
                shards = json.loads(Path(found).read_bytes())["weight_map"].values() if is_index else [file]
                return [*sorted(set(shards)), "adapter_model.safetensors", "adapter_model.bin"]
    return []


def flags_of(arguments: argparse.Namespace, contents: dict[str, Any]) -> dict[str, Any]:
    """The flags that shape answers and are not at their defaults. `contents` stand in for those that name a file."""

    def values(given: argparse.Namespace) -> dict[str, Any]:
        return vars(given) | dataclasses.asdict(Options(**compile_options(given)))

    defaults, flags = values(parse(["generate", "MODEL"])), {}
    for name, value in values(arguments).items():
        if name not in NOT_FLAGS | BY_CONTENT | OUTPUT | SPEED and value != defaults.get(name):
            shown = json.dumps(contents.get(name, value), default=str)
            flags[f"--{name.replace('_', '-')}"] = json.loads(shown) if len(shown) <= LONGEST_SHOWN else digest(shown)
    return flags


def identity(arguments: argparse.Namespace, tokenizer: Any, contents: dict[str, Any]) -> dict[str, Any]:
    """Each part by the name that a refusal gives it."""
    model = arguments.model
    return {
        "model weights": _files_digest(model, _weight_files(model)),
        "model config": _files_digest(model, CONFIG_FILES),
        "tokenizer": _files_digest(arguments.tokenizer or model, TOKENIZER_FILES),
        **({} if arguments.raw else {"chat template": digest(tokenizer.chat_template)}),
        **flags_of(arguments, contents),
    }
