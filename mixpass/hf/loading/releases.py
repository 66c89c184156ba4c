"""Where a release's files and transformers disagree, and `load` follows the release."""

import json
import os
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from mixpass.errors import warn_caller


def built_in_class(fields: dict[str, Any]) -> Any:
    """transformers' class for a config's `architectures`, or None. It spells Kimi-K2.5's with an underscore."""
    name = (fields.get("architectures") or [""])[0]
    spellings = (each for each in dir(transformers) if each.replace("_", "").lower() == name.replace("_", "").lower())
    return getattr(transformers, name, None) or getattr(transformers, next(spellings, ""), None)


def without_attention_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    """A stored config may name its authors' attention kernel, as Kimi-K2.5's does, which need not be installed."""
    return {
        name: without_attention_kernels(item) if name.endswith("config") and isinstance(item, dict) else item
        for name, item in fields.items()
        if name.lstrip("_") != "attn_implementation" or item in ("eager", "sdpa")
    }


def follow_yarn_apply_scale(config: Any, name: str | os.PathLike[str], hub: dict[str, Any]) -> None:
    """Mistral's `params.json` can turn YaRN's factor off. transformers does not read it, and scales the softmax."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if not (text.model_type.startswith("mistral") and rope.get("rope_type") == "yarn" and rope.get("mscale_all_dim")):
        return
    try:
        file = cached_file(name, "params.json", **hub)
    except OSError:
        file = None
    if file is None:
        if not os.path.isdir(name):
            warn_caller(f"{name} has no params.json at hand, so its softmax scale gets transformers' YaRN factor")
    elif (json.loads(Path(file).read_bytes()).get("yarn") or {}).get("apply_scale") is False:
        # In the config, so that a saved model has the same scale in transformers.
        text.rope_parameters = rope | {"mscale_all_dim": 0.0, "attention_factor": 1.0}
