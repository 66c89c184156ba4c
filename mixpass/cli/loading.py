"""Loads and compiles the model that a command names."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mixpass
from mixpass.cli.progress import waiting
from mixpass.fp8_weights import true_block_sizes


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise mixpass.ConfigError(f"cannot load {what}: {error}") from error


def load_tokenizer(arguments: argparse.Namespace) -> Any:
    with _loading(f"the tokenizer of {arguments.model}"):
        return AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)


def load_model(arguments: argparse.Namespace) -> Any:
    with _loading(arguments.model), true_block_sizes():
        device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)  # an absent device fails here, before any download
        config = AutoConfig.from_pretrained(arguments.model, trust_remote_code=False)
        # The checkpoint's own class, since image-text models and a few others are unknown to the auto class.
        loader = getattr(transformers, (config.architectures or [""])[0], AutoModelForCausalLM)
        model = loader.from_pretrained(arguments.model, dtype=arguments.dtype, trust_remote_code=False)
        return model.to(device)


def compile_model(model: Any, options: dict[str, Any]) -> Any:
    with waiting("Compiling (about a minute the first time; the result is cached)"):
        return mixpass.compile(model, **options)
