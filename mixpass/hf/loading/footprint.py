"""Checks, before a model loads, that its weights fit the free memory of their devices."""

import math
from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from mixpass.errors import TooLarge
from mixpass.ops.offloaded import unfilled_bytes

OWN_GROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the controller, the files of the limit and the usage, and the prefix of recursive statistics.
MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _free_in_group(folder: Path, limit: str, usage: str, prefix: str) -> float:
    try:
        free = int((folder / limit).read_text()) - int((folder / usage).read_text())
    except (OSError, ValueError):  # There is no such group, or its limit is "max".
        return math.inf
    lines = (folder / "memory.stat").read_text().splitlines() if (folder / "memory.stat").exists() else []
    counts = dict(map(str.split, lines))
    # The usage includes the page cache, which the system gives back.
    return free + sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))


def _free_in_groups() -> Iterator[float]:
    """A container's or a job's limit may be on this process's group, or on any above it."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents) if controller in MEMORY_FILES else ():
            yield _free_in_group(CGROUPS / controller / group.relative_to("/"), *MEMORY_FILES[controller])


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # in torch's allocator
        return torch.cuda.mem_get_info(device)[0] + idle
    return float(max(0, min([psutil.virtual_memory().available, *_free_in_groups()]) - unfilled_bytes()))


def is_sharded(model: Any) -> bool:
    return getattr(model.config, "distributed_config", None) is not None


def shortfall(model: Any, device_map: Any, without: Container[str] = ()) -> str | None:
    """Says where the weights do not fit. It skips a computed `device_map`, which offloads, and a sharded model."""
    if isinstance(device_map, str) or is_sharded(model):
        return None
    places, needed = sorted((device_map or {"": "cpu"}).items(), reverse=True), Counter[torch.device]()
    for path, weight in model.named_parameters():
        place = next((place for name, place in places if f"{path}.".startswith(f"{name}.".lstrip("."))), "disk")
        if place != "disk" and path not in model.all_tied_weights_keys and path not in without:
            needed[torch.device(place)] += weight.nbytes
    for device, size in needed.items():
        if device.type in ("cpu", "cuda") and size > (free := free_bytes(device)):
            return f"its weights need {size / 1e9:,.3g} GB on {device}, where {free / 1e9:,.3g} GB are free"
    return None


def check_fits(model: Any, device_map: Any, weights: str | None) -> None:
    if lacking := shortfall(model, device_map):
        fewer_bits = "is the smallest format" if weights == "int4" else '(weights="int4") takes under 5 bits a weight'
        error = TooLarge(
            f"cannot load {model.name_or_path}: {lacking}. --weights int4 {fewer_bits}, and --device-map auto "
            "with --offload-folder leaves what does not fit on disk"
        )
        error.shortfall = lacking
        raise error
