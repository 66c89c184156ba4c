"""Checks, before a model loads, that its weights fit the free memory of their devices."""

from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import torch

from mixpass.errors import TooLarge

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # in torch's allocator
        return torch.cuda.mem_get_info(device)[0] + idle
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return float(min(psutil.virtual_memory().available, float("inf" if limit == "max" else limit)))


def check_fits(model: Any, device_map: Any, weights: str | None) -> None:
    """Raises TooLarge. It skips a computed `device_map`, which offloads, and ranks, which may be on other machines."""
    if isinstance(device_map, str) or getattr(model.config, "distributed_config", None) is not None:
        return
    places, needed = sorted((device_map or {"": "cpu"}).items(), reverse=True), Counter[torch.device]()
    for path, weight in model.named_parameters():
        place = next((place for name, place in places if f"{path}.".startswith(f"{name}.".lstrip("."))), "disk")
        if place != "disk" and path not in model.all_tied_weights_keys:
            needed[torch.device(place)] += weight.nbytes
    for device, size in needed.items():
        if device.type in ("cpu", "cuda") and size > (free := free_bytes(device)):
            shortfall = f"its weights need {size / 1e9:,.3g} GB on {device}, where {free / 1e9:,.3g} GB are free"
            fewer_bits = (
                "is the smallest format" if weights == "int4" else '(weights="int4") takes under 5 bits a weight'
            )
            error = TooLarge(
                f"cannot load {model.name_or_path}: {shortfall}. --weights int4 {fewer_bits}, and --device-map auto "
                "with --offload-folder leaves what does not fit on disk"
            )
            error.shortfall = shortfall
            raise error
