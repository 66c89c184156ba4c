"""Compiles the C++ kernels on first use, and keeps the library for later processes."""

import functools
import hashlib
import os
import platform
import shlex
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import ninja
import torch
from filelock import FileLock
from torch import Tensor

from mixpass.kernels.interface import dense_shapes, routed_shape

SOURCES = Path(__file__).parent
# Without NDEBUG, some of torch's classes have other members than in its library.
FLAGS = ("-O3", "-DNDEBUG", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi")
AVX512 = ("-DVECTOR_LANES=16", "-DINTEGER_MATMULS", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma")
INSTRUCTION_SETS = {
    "avx512_bf16": (*AVX512, "-mavx512vnni", "-mavx512bf16", "-DPAIRED_MATMULS"),
    "avx512_vnni": (*AVX512, "-mavx512vnni"),
    "avx512": AVX512,
    "avx2": ("-DVECTOR_LANES=8", "-DINTEGER_MATMULS", "-mavx2", "-mfma", "-mf16c", "-mtune=haswell"),
    "portable": ("-DVECTOR_LANES=4",),
}
WAY_OUT = (  # Inductor needs a C++ compiler too.
    'or pass backend="reference", compiler="eager" (--backend reference --compiler eager) to use plain torch, which is '
    "slower"
)

_loading = threading.Lock()


class BuildError(RuntimeError):
    """The native CPU kernels could not be built or loaded."""


class Ops(NamedTuple):
    """The ops of ops.cpp and recording.cpp."""

    write_cache: Callable[..., None]
    read_cache: Callable[..., Tensor]
    decode: Callable[..., tuple[Tensor, Tensor]]
    prefill: Callable[..., tuple[Tensor, Tensor]]
    index_scores: Callable[..., Tensor]
    linears: Callable[..., list[Tensor]]
    head_linear: Callable[..., Tensor]
    routed_linear: Callable[..., Tensor]
    fused_experts: Callable[..., Tensor]
    dequantize: Callable[..., Tensor]
    quantize: Callable[..., tuple[Tensor, Tensor]]
    checksum: Callable[..., Tensor]
    record: Callable[..., tuple[Tensor, int, str]]
    cut_recording: Callable[..., None]
    replay: Callable[..., None]
    allocate: Callable[..., Tensor]
    add_function: Callable[..., None]


def native_instruction_set() -> str:
    """The one that torch's own kernels use, so `ATEN_CPU_CAPABILITY` sets both."""
    name = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    features = torch.cpu.get_capabilities()
    if name != "avx512" or not features["avx512_vnni"]:
        return name
    # Intel's CPUs, which have AMX, multiply bf16 pairs no faster than floats.
    paired = features["avx512_bf16"] and not features["amx_tile"]
    return "avx512_bf16" if paired else "avx512_vnni"


def multiplies_integers() -> bool:
    """Whether this CPU's build has the integer matmuls, which read interleaved weights."""
    return "-DINTEGER_MATMULS" in INSTRUCTION_SETS[native_instruction_set()]


def library_path(instruction_set: str) -> Path:
    digest = hashlib.sha256(repr((torch.__version__, platform.machine(), _flags(instruction_set))).encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache" / "torch_extensions")
    return root / "mixpass" / f"{instruction_set}-{digest.hexdigest()[:16]}.so"


@functools.cache
def load(instruction_set: str | None = None) -> Ops:
    """The ops for an instruction set, by default this CPU's. Builds them unless an earlier process has."""
    instruction_set = instruction_set or native_instruction_set()
    namespace = getattr(torch.ops, _namespace(instruction_set))
    with _loading:
        if not hasattr(namespace, "linears"):
            _load_library(instruction_set)
            # Inductor's graphs call these directly.
            torch.library.register_fake(namespace.fused_experts.default, lambda x, *_: x.new_empty(x.shape))
            torch.library.register_fake(namespace.linears.default, dense_shapes)
            torch.library.register_fake(namespace.routed_linear.default, routed_shape)
    return Ops(*(getattr(namespace, name).default for name in Ops._fields))


def _namespace(instruction_set: str) -> str:
    return f"mixpass_cpu_{instruction_set}"


def _flags(instruction_set: str) -> list[str]:
    return [*FLAGS, *INSTRUCTION_SETS[instruction_set], f"-DOP_NAMESPACE={_namespace(instruction_set)}"]


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_whole(library: Path) -> bool:
    """Loading a library that is cut short would kill the process."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library)
    except FileNotFoundError:
        return False


def _load_library(instruction_set: str) -> None:
    library = library_path(instruction_set)
    try:
        if not _is_whole(library):
            library.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library.with_suffix(".lock")):  # the system frees it if this process is killed
                if not _is_whole(library):
                    return _build_and_load(instruction_set, library)
        torch.ops.load_library(str(library))
    except OSError as error:
        raise BuildError(
            f"The native CPU kernels could not be stored at or loaded from {library}: {error}\n"
            f"Set TORCH_EXTENSIONS_DIR to a writable folder, {WAY_OUT}."
        ) from error


def _build_and_load(instruction_set: str, library: Path) -> None:
    from torch.utils import cpp_extension  # slow to import, and a warm load has no use for it

    compiler = cpp_extension.get_cxx_compiler()
    if not shutil.which(shlex.split(compiler)[0]):
        raise BuildError(
            f"The native CPU kernels need a C++ compiler, and {compiler!r} was not found. "
            f"Install GCC or Clang (CXX names the one to use), {WAY_OUT}."
        )
    # A fresh folder holds nothing from a killed build, and the library appears in the cache whole or not at all.
    with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent) as folder, _ninja_on_path():
        try:
            cpp_extension.load(
                _namespace(instruction_set),
                [str(source) for source in sorted(SOURCES.glob("*.cpp"))],
                extra_cflags=_flags(instruction_set),
                build_directory=folder,
                is_python_module=False,
            )
        except Exception as error:
            raise BuildError(
                f"The native CPU kernels failed to build with {compiler!r}. "
                f"Set CXX to a recent GCC or Clang, {WAY_OUT}.\n{error}"
            ) from error
        (built,) = Path(folder).glob("*.so")  # torch numbers the name after a failed attempt
        library.with_suffix(".sha256").write_bytes(_checksum(built))
        built.replace(library)


@contextmanager
def _ninja_on_path() -> Iterator[None]:
    """torch looks for ninja on PATH alone, which lacks it when the virtual environment is not activated."""
    path = os.environ.get("PATH")
    os.environ["PATH"] = os.pathsep.join([path or os.defpath, ninja.BIN_DIR])
    try:
        yield
    finally:
        if path is None:
            del os.environ["PATH"]
        else:
            os.environ["PATH"] = path
