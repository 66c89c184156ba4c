"""What compiling costs in time and memory, each case in a process of its own: python benchmarks/startup.py

Time runs from the start of the process to the first token, and so covers importing and loading too. Memory is the
process's resident set, as Linux counts it. The cold process has empty caches, so it also builds the kernels. Other
depths than 30 are random models of the same layer: compare their times after loading.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

CASES = [("transformers", 30), ("mixpass cold", 30), ("mixpass warm", 30), ("mixpass warm", 3), ("mixpass warm", 60)]


def peak_megabytes() -> float:
    """The peak resident memory since the last call."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    Path("/proc/self/clear_refs").write_text("5")
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def measure(side: str, layers: int, started: float) -> dict[str, float]:
    from workloads import chat, left_padded

    import mixpass

    model, prompts, new_tokens = chat()
    if layers != model.config.num_hidden_layers:
        model.config.num_hidden_layers = model.config.first_k_dense_replace = layers
        model = type(model)._from_config(model.config, dtype=model.dtype).eval()
    loaded = time.time()
    if ours := side != "transformers":
        model = mixpass.compile(model)
    model.generate(**left_padded([prompts[0][:16]]), max_new_tokens=1, do_sample=False)
    figures = {"first token, s": time.time() - started, "of it after loading": time.time() - loaded}
    weights = sum(weight.nbytes for weight in model.parameters()) / 1e6
    figures |= {"weights, MB": weights, "other resident": psutil.Process().memory_info().rss / 1e6 - weights}
    if layers == 30:
        peak_megabytes()
        before = peak_megabytes()
        new_tokens = new_tokens if ours else 1  # transformers peaks in its prefill
        model.generate(**left_padded(prompts), min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False)
        figures["peak rise in `chat`"] = peak_megabytes() - before
        if ours:
            pages = sum(-(-(len(prompt) + new_tokens) // 64) for prompt in prompts)
            figures["of it cache"] = 64 * pages * model.engine.stats.cache_bytes_per_token / 1e6
    return figures


def main() -> None:
    with tempfile.TemporaryDirectory() as caches:
        environment = os.environ | {"TORCH_EXTENSIONS_DIR": caches, "TORCHINDUCTOR_CACHE_DIR": caches, "TMPDIR": caches}
        for side, layers in CASES:
            command = [sys.executable, __file__, side, str(layers), str(time.time())]
            figures = json.loads(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL))
            print(f"{side}, {layers} layers:", "; ".join(f"{name} {x:.1f}" for name, x in figures.items()), flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])))) if sys.argv[1:] else main()
