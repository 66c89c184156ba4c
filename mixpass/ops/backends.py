"""Chooses and loads the kernels for a device."""

import functools
import importlib
import importlib.util
from typing import cast

import torch

from mixpass.errors import ConfigError
from mixpass.kernels.cpu import build
from mixpass.kernels.interface import INVARIANT, Backend

MODULES = {
    "triton": "mixpass.kernels.gpu.backend",
    "cpu": "mixpass.kernels.cpu.backend",
    "reference": "mixpass.kernels.reference",
    f"triton{INVARIANT}": "mixpass.kernels.gpu.invariant",
    f"cpu{INVARIANT}": "mixpass.kernels.cpu.invariant",
    f"reference{INVARIANT}": "mixpass.kernels.invariant",
}
BY_DEVICE = {"cuda": "triton", "cpu": "cpu"}


def _interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def _check_gpu(device: torch.device) -> None:
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip or gpu.major < 8:  # The kernels hold PTX, and need bf16 tensor cores.
        kind = "runs on ROCm" if torch.version.hip else f"is sm_{gpu.major}{gpu.minor}"
        raise ConfigError(
            f"mixpass's GPU kernels need an NVIDIA GPU of sm_80 (Ampere) or newer, and the {gpu.name} {kind}; "
            'backend="reference" runs on plain torch'
        )


def choose_backend(name: str, device: torch.device) -> str:
    """Resolves "auto", and refuses a backend that cannot run on the device."""
    if name == "auto":
        if device.type not in BY_DEVICE:
            raise ConfigError(f'mixpass has no kernels for {device.type}; backend="reference" runs on plain torch')
        name = BY_DEVICE[device.type]
    if name == "cpu" and device.type != "cpu":
        raise ConfigError(f'backend="cpu" needs a model on the CPU, and this one is on {device}')
    if name == "triton" and device.type == "cuda":
        _check_gpu(device)
    if name == "triton" and importlib.util.find_spec("triton") is None:
        raise ConfigError('backend="triton" needs the triton package, which runs on Linux only')
    if name == "triton" and device.type != "cuda" and not (device.type == "cpu" and _interpreting()):
        raise ConfigError(
            f'backend="triton" needs a model on a GPU, or on the CPU with TRITON_INTERPRET=1; this one is on {device}'
        )
    return name


@functools.cache
def load_backend(name: str) -> Backend:
    if name == "cpu":
        try:
            build.load()
        except build.BuildError as error:
            raise ConfigError(str(error)) from error
    return cast(Backend, importlib.import_module(MODULES[name]))
