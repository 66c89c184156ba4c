"""What a checkpoint holds beside the model's weights, and a save keeps: activation scales and the prediction layer."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import cached_file

from mixpass.errors import ConfigError
from mixpass.hf import transformers_private
from mixpass.hf.loading.checkpoint import (
    Header,
    StoredWeight,
    declared_blocks,
    format_of,
    mapped_reader,
    read_headers,
    stored_quantization,
    stored_weights,
    weight_files,
)
from mixpass.hf.loading.files import WatchedFile
from mixpass.hf.packed.layout import in_a_temporary_file
from mixpass.kernels import reference
from mixpass.kernels.weights import Packed

ACTIVATION_SCALE = re.compile(r"[._](activation|input|output|[qkv])_(scale|zero_point)$")
LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
OWN_PREFIX = re.compile(r"(^|\.)mtp(_layers)?\.")  # Other releases store it as one more layer after the last.
WAY_OUT = "prediction_layer=False saves the model without it"


def layer_number(key: str) -> int:
    return int(found[1]) if (found := LAYER_NUMBER.search(key)) else -1


def renamer(transforms: Iterable[Any]) -> Callable[[str], str]:
    """Gives a key the name that it would have in the model. Saving undoes that."""
    renamings = copy.deepcopy([each for each in transforms if isinstance(each, transformers_private.WeightRenaming)])
    return lambda key: transformers_private.rename_source_key(key, renamings, [])[0]


def activation_scales(headers: Mapping[str, Header], rename: Callable[[str], str]) -> dict[str, Tensor]:
    read = mapped_reader(headers.values())
    return {rename(key): read(key).clone() for key in filter(ACTIVATION_SCALE.search, headers)}


@dataclass(frozen=True)
class PredictionLayerFiles:
    """Where a model's multi-token prediction layer is stored. It is too large to hold in case of a save."""

    headers: dict[str, Header]
    files: list[WatchedFile]
    layers: int  # of the model that it follows
    quantization: dict[str, Any]

    @classmethod
    def find(cls, folder: Path, config: Any, variant: str | None = None) -> "PredictionLayerFiles | None":
        layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
        headers = read_headers(str(file.absolute()) for file in weight_files(folder, variant))
        follows = any(layer_number(key) == layers and ".eh_proj." in key for key in headers)
        keys = (key for key in headers if OWN_PREFIX.search(key) or (follows and layer_number(key) >= layers))
        own = {key: headers[key] for key in keys}
        if not own:
            return None
        files = list(map(WatchedFile, {each.file for each in own.values()}))
        return cls(own, files, layers, stored_quantization(folder))

    @property
    def changed(self) -> bool:
        return any(file.changed for file in self.files)

    def _dequantized(self, weight: StoredWeight, read: Callable[[str], Tensor], dtype: Any) -> Tensor:
        assert weight.scales is not None
        *stack, outputs, inputs = weight.data.shape
        if weight.data.dtype == "I32":
            outputs, inputs = read(f"{weight.name}_shape").tolist()[-2:]
        form = format_of(weight, outputs, inputs, declared_blocks(self.quantization) if self.quantization else [])
        scales = read(weight.scales.key).reshape(*stack, *form.scale_shape(outputs, inputs))
        packed = Packed(read(weight.data.key).view(torch.uint8), scales, form)
        return in_a_temporary_file(reference.dequantize(packed, dtype))

    def _tensors(self, model: Any) -> dict[str, Tensor]:
        """As they are stored, unless the config that is saved no longer describes that format."""
        read, quantizer = mapped_reader(self.headers.values()), getattr(model, "hf_quantizer", None)
        tensors = {key: read(key) for key in self.headers}
        if quantizer is None or getattr(quantizer.quantization_config, "weights", None):
            for weight in (weight for weight in stored_weights(self.headers) if weight.scales):
                for header in weight.headers:
                    del tensors[header.key]
                tensors[weight.name] = self._dequantized(weight, read, model.dtype)
        rename = renamer(transformers_private.weight_conversions(model))
        return {rename(key): tensor for key, tensor in tensors.items()}

    @contextmanager
    def in_state_dict(self, model: Any) -> Iterator[None]:
        if model.config.get_text_config().num_hidden_layers != self.layers:
            raise ConfigError(f"the checkpoint's prediction layer follows a model of {self.layers} layers. {WAY_OUT}")
        for file in (file for file in self.files if file.changed):
            raise ConfigError(f"the prediction layer was in {file.path}, which has changed or is gone. {WAY_OUT}")
        with ExitStack() as stack:
            for file in self.files:
                stack.enter_context(file.unchanged())
            tensors = self._tensors(model)
            stack.enter_context(model.register_state_dict_post_hook(lambda _, own, *__: own.update(tensors | own)))
            yield


def folder_of(model: Any, **hub: Any) -> Path | None:
    """The folder that the model was loaded from, or its place in the Hub's cache, if that is still there."""
    hub = {"revision": transformers_private.commit_of(model.config)} | hub | {"local_files_only": True}
    try:
        config = cached_file(model.name_or_path, "config.json", **hub) if model.name_or_path else None
    except (OSError, ValueError):
        return None
    return Path(config).parent if config else None


def find_prediction_layer(model: Any, variant: str | None = None, **hub: Any) -> PredictionLayerFiles | None:
    try:
        return PredictionLayerFiles.find(folder, model.config, variant) if (folder := folder_of(model, **hub)) else None
    except ValueError:  # Damaged files give `use_mtp` no layer either, and must not keep a model from being saved.
        return None


def prediction_layer_files(model: Any) -> PredictionLayerFiles | None:
    """`load` has noted them. For a model that the caller loaded, they are looked up now."""
    return model.prediction_layer_files if hasattr(model, "prediction_layer_files") else find_prediction_layer(model)
