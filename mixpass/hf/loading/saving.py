"""`save_pretrained` for compiled models. It completes or changes nothing, and what it saves loads again, whole."""

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from mixpass.errors import ConfigError
from mixpass.hf.adapters import is_peft_model
from mixpass.hf.loading.checkpoint import weight_files
from mixpass.hf.loading.conversion import NOT_SAVED
from mixpass.hf.loading.staging import replacing
from mixpass.hf.loading.unloaded import PredictionLayerFiles, prediction_layer_files
from mixpass.hf.packed.modules import frozen_paths, plain_shapes
from mixpass.hf.placement import offloads_experts
from mixpass.hf.ranks import ranks_of
from mixpass.hf.transformers_private import saves_only_adapters

ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
EARLIER_ADAPTER = "earlier_adapter"


def _check_config_describes(model: Any, way_out: str) -> None:
    try:
        with torch.device("meta"):
            described = plain_shapes(type(model)(type(model.config).from_dict(model.config.to_dict())))
    except Exception as error:
        raise ConfigError(f"the model would not load again, since its config builds none: {error}{way_out}") from error
    held = plain_shapes(model)
    for path in (path for path in described | held if described.get(path) != held.get(path)):
        raise ConfigError(
            f"the model would not load again: {path} is {held.get(path, 'absent')} in it, and "
            f"{described.get(path, 'absent')} by its config. Make the config describe the model{way_out}"
        )


def _outdated(folder: Path, new: Path, variant: str | None) -> Iterator[Path]:
    """The old files that would shadow the new ones, or be mistaken for them."""
    for config in new.rglob(ADAPTER[0]):
        yield from (config.relative_to(new).with_name(name) for name in ADAPTER)
    if not (new / "config.json").exists():
        return
    infix, shard = re.escape(f".{variant}" if variant else ""), r"(-\d+-of-\d+)?"
    weights = re.compile(
        rf"(pytorch_)?model({infix}{shard}\.(safetensors|bin)|\.(safetensors|bin)\.index{infix}\.json)"
    )
    yield from (Path(name) for name in os.listdir(folder) if weights.fullmatch(name))
    with suppress(ValueError, KeyError):  # a damaged index
        yield from (Path(file.name) for file in weight_files(folder, variant) if file.parent == folder)
    # transformers would apply an adapter to the new weights, which may have it merged in. It may be the only copy.
    names = (EARLIER_ADAPTER + (f"_{number}" if number else "") for number in itertools.count())
    aside = new / next(name for name in names if not (folder / name).exists())
    for name in (name for name in ADAPTER if (folder / name).exists()):
        aside.mkdir(exist_ok=True)
        shutil.copy(folder / name, aside)
        yield Path(name)


def save_pretrained(model: Any, theirs: Callable[..., Any], given: dict[str, Any]) -> None:
    """`theirs` is the uncompiled model's method, and `given` are its arguments by name, and `prediction_layer`."""
    if "save_directory" not in given:
        raise TypeError("save_pretrained() needs save_directory")
    folder, wants_layer = Path(given.pop("save_directory")), given.pop("prediction_layer", True)
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"cannot save to {folder}: it is not a folder")
    if given.get("distributed_checkpoint"):
        raise ConfigError("distributed_checkpoint=True cannot be saved atomically: save the uncompiled model")
    if given.get("push_to_hub"):
        given.setdefault("repo_id", folder.name)
    layer: PredictionLayerFiles | None = None
    if not (is_peft_model(model) or saves_only_adapters(model)):
        if offloads_experts(model):
            raise ConfigError(NOT_SAVED)
        packed = bool(frozen_paths(dict(model.named_modules())))
        if packed and not given.get("save_original_format", True):
            raise ConfigError("nothing could read packed weights that were saved with save_original_format=False")
        if given.get("state_dict") is not None:
            if packed:
                raise ConfigError("a packed model saves its own weights: leave out state_dict")
        else:
            if packed or not hasattr(model, "hf_quantizer"):  # Another quantizer's modules are its own business.
                way_out = "" if packed else ", or pass state_dict=model.state_dict() to save it as it is"
                _check_config_describes(model, way_out)
            layer = prediction_layer_files(model) if wants_layer else None
    with replacing(folder, lambda new: _outdated(folder, new, given.get("variant"))) as new, ExitStack() as stack:
        if is_peft_model(model) and (folder / "README.md").exists():  # PEFT updates the model card.
            shutil.copyfile(folder / "README.md", new / "README.md")
        if layer:
            stack.enter_context(layer.in_state_dict(model))
        theirs(str(new), **given)
    ranks_of(model).meet("the end of a save")
    if layer and layer.changed:  # The save has replaced its files.
        model.prediction_layer_files = PredictionLayerFiles.find(folder, model.config, given.get("variant"))
