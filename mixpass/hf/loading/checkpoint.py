"""What a checkpoint's files hold, from their headers alone: which tensors are packed, and in what format."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mixpass.errors import ConfigError
from mixpass.kernels.weights import GROUP, PLAIN, WeightFormat

KNOWN_FORMATS = "block-wise FP8, FP4 with a ue8m0 scale for each 32, and compressed-tensors' symmetric INT4 and INT8"
SCALE_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
SCALE_DTYPES |= dict.fromkeys(["F8_E8M0", "U8"], torch.float8_e8m0fnu)
DTYPES = SCALE_DTYPES | {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8, "I8": torch.int8, "I32": torch.int32}
DTYPES |= {"I16": torch.int16, "F64": torch.float64}
FLOATS = ("F64", "F32", "BF16", "F16")
# What may lie beside a packed weight, and is not needed. Activations are never quantised to its scales.
UNREAD = ("input_scale", "input_zero_point", "activation_scale")
UNSUPPORTED = {
    "_zero_point": "a zero point",
    "_g_idx": "reordered groups",
    "_global_scale": "a second scale",
    "_scale_2": "a second scale",
}


class Header(NamedTuple):
    file: str
    key: str
    name: str  # the key, after the model's renamings
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    offset: int = 0  # of its first byte in the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def item(self, number: int) -> "Header":
        """Of one entry along the first dimension. A scalar serves all entries."""
        one = self._replace(shape=self.shape[1:])
        return one._replace(offset=self.offset + number * one.nbytes) if self.shape else self


@dataclass(frozen=True)
class StoredWeight:
    name: str  # the key that it would have unquantized
    data: Header
    scales: Header | None = None
    unread: tuple[Header, ...] = ()

    @property
    def headers(self) -> list[Header]:
        return [self.data, *filter(None, [self.scales]), *self.unread]

    def renamed(self, rename: Callable[[str], str]) -> "StoredWeight":
        data, *others = (header._replace(name=rename(header.key)) for header in self.headers)
        return StoredWeight(rename(self.name), data, others[0] if others else None, tuple(others[1:]))


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """The safetensors files that transformers would load."""
    infix = f".{variant}" if variant else ""
    single, index = folder / f"model{infix}.safetensors", folder / f"model.safetensors.index{infix}.json"
    if single.exists() or not index.exists():
        return [single] if single.exists() else []
    return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})


def stored_quantization(folder: Path) -> dict[str, Any]:
    fields = json.loads((folder / "config.json").read_bytes())
    return fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config") or {}


def mapped_reader(headers: Iterable[Header]) -> Callable[[str], Tensor]:
    """Gives a key's tensor mapped from its file, so that only the slices in use are read."""
    files = {header.key: header.file for header in headers}
    opened = functools.cache(lambda file: safe_open(file, framework="pt"))
    return lambda key: opened(files[key]).get_slice(key)[...]


def read_headers(files: Iterable[str]) -> dict[str, Header]:
    headers = {}
    for file in files:
        if not Path(file).is_file():
            raise ConfigError(f"the checkpoint's index lists {Path(file).name}, which is missing: download it again")
        try:
            with safe_open(file, framework="pt") as checked, open(file, "rb") as raw:  # safetensors gives no offsets.
                entries, start = json.loads(raw.read(int.from_bytes(raw.read(8), "little"))), raw.tell()
                for key in checked.keys():  # noqa: SIM118
                    dtype, shape, offsets = (entries[key][field] for field in ("dtype", "shape", "data_offsets"))
                    headers[key] = Header(file, key, key, dtype, tuple(shape), start + offsets[0])
        except SafetensorError as error:
            raise ConfigError(
                f"{file} ({Path(file).stat().st_size:,} bytes) is cut short or damaged: download it again. {error}"
            ) from error
    return headers


def stored_weights(headers: Mapping[str, Header]) -> list[StoredWeight]:
    """Groups each weight with its scales. A scale beside a tensor makes it packed, whatever the config says."""
    weights = []
    for key, header in headers.items():
        name = key.removesuffix("_packed")
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        beside = f"{name}_scale_inv", f"{name}_scale", f"{stem}scale"
        scales = next((headers[each] for each in beside if each in headers), None)
        if header.dtype in FLOATS or len(header.shape) < 2:
            scales = None
        for suffix, what in UNSUPPORTED.items() if scales else ():
            if name + suffix in headers:
                raise ConfigError(f"{key} is stored with {what}, {name + suffix}. mixpass reads {KNOWN_FORMATS}")
        unread = tuple(headers[each] for each in (f"{name}_shape", *(stem + end for end in UNREAD)) if each in headers)
        weights.append(StoredWeight(name, header, scales, unread) if scales else StoredWeight(name, header))
    taken = {weight.scales.key for weight in weights if weight.scales}
    return [weight for weight in weights if weight.data.key not in taken]


def declared_blocks(quantization: Mapping[str, Any]) -> list[tuple[int, int]]:
    """The block sizes that a `quantization_config` declares. Raises for a method that mixpass could misread."""
    method = quantization.get("quant_method")
    if method == "fp8":
        return [tuple(block)] if (block := quantization.get("weight_block_size")) else []
    if method != "compressed-tensors":
        raise ConfigError(f"its weights are stored in an unknown format, {method!r}. mixpass reads {KNOWN_FORMATS}")
    if (
        quantization.get("transform_config")
        or (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense"
    ):
        raise ConfigError(f"its weights are stored rotated or sparse. mixpass reads {KNOWN_FORMATS}")
    blocks = []
    for group in (quantization.get("config_groups") or {}).values():
        scheme = group.get("weights") or {}
        if scheme.get("num_bits", 8) not in (4, 8) or not scheme.get("symmetric", True):
            kind = f"{'' if scheme.get('symmetric', True) else 'asymmetric '}{scheme.get('num_bits')}-bit"
            raise ConfigError(f"its weights are stored as {kind} numbers. mixpass reads {KNOWN_FORMATS}")
        blocks.append(scheme.get("block_structure") or (1, max(1, scheme.get("group_size") or 1)))
    return [(height, width) for height, width in blocks]


def format_of(weight: StoredWeight, outputs: int, inputs: int, declared: list[tuple[int, int]]) -> WeightFormat:
    """The format of a stored weight whose dequantized matrices are [outputs, inputs]."""
    data, scales = weight.data, weight.scales
    if scales is None:
        if data.shape[-2:] != (outputs, inputs):
            raise ConfigError(
                f"{data.key} has shape {list(data.shape)}, where the config calls for {[outputs, inputs]}"
            )
        return PLAIN
    by_width: dict[str, dict[float, str]] = {
        "F8_E4M3": {inputs: "e4m3"},
        "I32": {-(inputs // -8): "uint4b8", -(inputs // -4): "uint8b128"},
        "I8": {inputs / 2: "e2m1", inputs: "int8"},
        "U8": {inputs / 2: "e2m1"},
    }
    codes = by_width.get(data.dtype, {}).get(data.shape[-1]) if data.shape[-2] == outputs else None
    for block in *declared, (1, GROUP), (128, 128), (1, inputs), (outputs, inputs):
        if codes and scales.dtype in SCALE_DTYPES:
            form = WeightFormat(codes, block, SCALE_DTYPES[scales.dtype])
            if form.scale_shape(outputs, inputs) == (1, 1, *scales.shape)[-2:]:
                return form
    raise ConfigError(
        f"{data.key} is stored in an unknown format: {data.dtype} {list(data.shape)} with {scales.dtype} scales "
        f"{list(scales.shape)}, for a weight of [{outputs}, {inputs}]. mixpass reads {KNOWN_FORMATS}"
    )
