"""Loads the tokenizer that a command names."""

import argparse
from typing import Any

from transformers import AutoTokenizer

from mixpass.errors import ConfigError


def load_tokenizer(arguments: argparse.Namespace) -> Any:
    try:
        return AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"cannot load the tokenizer of {arguments.model}: {error}") from error
