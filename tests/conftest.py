import gc
import os
import re
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from packaging.version import Version

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Parallel workers that each take every core spend their time waiting for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))

torch.backends.cudnn.allow_tf32 = False  # the oracle's convolutions must be true fp32
# The tolerances are for sums in fp32, which cuBLAS otherwise gives up when it splits a product.
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

NEED_NEWER_TRANSFORMERS = {
    "deepseek_v4": "its older compressor is refused",
    "longcat_flash": "its older experts cannot be traced",
    "glm5_next": "its config has other layer types",
}
NEED_PACKAGES = {"serving": ("fastapi", "uvicorn", "openai"), "hf/test_adapters.py": ("peft",)}
# Further cases of what other tests cover, each of which takes a trace or a build. `pytest --all` runs them too.
FURTHER_CASES = (
    r"own_attention_is_served\[(rope_|expanded_|keys_before|learned_)",
    r"equals_its_own_forward\[(norm_on_values|soft_capped_without|two_latents_apart|two_softmaxes|multi_query|a_latent)",
    r"cannot_be_paged_is_refused\[(only_a_part|a_scale)",
    r"test_backends_and_compilers\[.*triton-eager",
    r"prediction_layer_loads_from_fp8.*glm4",
    r"test_each_kind_of_attention\[.*reference",
    r"test_sparse_family_on_triton\[deepseek_v32",
    r"fit_the_card\[(few-heads|rank-1024|fp32|sm_100-fp4|sm_80-int4)",
)
collect_ignore = [path for path, packages in NEED_PACKAGES.items() if not all(map(find_spec, packages))]


@pytest.fixture(scope="session", autouse=True)
def one_trace_for_each_model():
    """`compile` always traces, and many tests compile models that differ only in weights. Gives the real function."""
    from mixpass.runtime.execution import runner

    real, kept = runner.program_for, {}

    def program_for(model, structure, backend, custom_passes, _):
        if (key := (structure, backend, custom_passes)) not in kept:
            kept[key] = real(model, *key)
            gc.freeze()  # or every later collection would walk its graph
        return kept[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "program_for", program_for)
        yield real


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the further cases, which take some minutes more")


def pytest_collection_modifyitems(config, items):
    further = list(FURTHER_CASES)
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        further.append(r"test_cpu_kernels.py.*[-\[]portable")  # a second build of the kernels
    if not config.getoption("all"):
        left_out = {item for item in items if re.search("|".join(further), item.nodeid)}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # Each trace ends with a collection, which need not walk what the libraries have imported.


def pytest_report_header():
    return [f"leaving out tests/{path}, which needs {', '.join(NEED_PACKAGES[path])}" for path in collect_ignore]


def pytest_runtest_setup(item):
    """A test that names a family as a parameter is skipped where this release of transformers cannot serve it."""
    from tests import zoo

    for name in getattr(getattr(item, "callspec", None), "params", {}).values():
        if isinstance(name, str) and name in zoo.CONFIGS:
            if name not in zoo.NAMES:
                pytest.skip(f"this transformers has no {name}")
            if name in NEED_NEWER_TRANSFORMERS and Version(version("transformers")) < Version("5.27"):
                pytest.skip(f"{name} needs transformers 5.27: {NEED_NEWER_TRANSFORMERS[name]}")


@pytest.fixture
def free_drafts(monkeypatch):
    """Every draft that is offered is sent, however unlikely it is."""

    def all_of_them(offers, *_):
        return [len(list(offer.rates)) for offer in offers]

    monkeypatch.setattr("mixpass.runtime.speculation.draft_lengths", all_of_them)
