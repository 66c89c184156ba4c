"""The build, on a one-line library in place of the kernels, so that each compile is quick."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mixpass.kernels.cpu import build

STUB = "int stub() { return 1; }\n"


@pytest.fixture
def sources(tmp_path, monkeypatch):
    folder = tmp_path / "sources"
    folder.mkdir()
    (folder / "stub.cpp").write_text(STUB)
    monkeypatch.setattr(build, "SOURCES", folder)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    return folder


def wrap_compiler(tmp_path, monkeypatch, before):
    """Runs the shell command `before` ahead of each compile."""
    script = tmp_path / "g++"
    script.write_text(f'#!/bin/sh\ncase "$*" in *stub.cpp*) {before};; esac\nexec {shutil.which("c++")} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("TORCH_NO_COMPILER_WRAPPER", "1")  # ccache, where it is installed, runs the compiler twice.


def load_stub():
    build._load_library("portable")


def test_load_is_idempotent():
    assert build.load() == build.load() == build.load(build.native_instruction_set())


def test_builds_without_ninja_on_path_and_changes_no_setting(sources, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    environment, threads = dict(os.environ), torch.get_num_threads()
    load_stub()
    library = build.library_path("portable")
    assert (dict(os.environ), torch.get_num_threads()) == (environment, threads)
    assert {path for path in library.parent.iterdir() if path.suffix not in (".lock", ".sha256")} == {library}


def test_a_warm_load_needs_no_compiler(sources, monkeypatch):
    load_stub()
    monkeypatch.setenv("CXX", "no-such-compiler")
    load_stub()
    assert str(build.library_path("portable")) in torch.ops.loaded_libraries


def test_whatever_shapes_the_library_is_in_its_name(sources, monkeypatch):
    changes = [
        lambda: (sources / "stub.cpp").write_text(STUB + "\n"),
        lambda: (sources / "stub.h").write_text("\n"),
        lambda: monkeypatch.setattr(build, "FLAGS", ("-O1",)),
        lambda: monkeypatch.setattr(torch, "__version__", "1.0"),
    ]
    paths = {build.library_path("avx2"), build.library_path("portable")}
    for change in changes:
        change()
        paths.add(build.library_path("portable"))
    assert len(paths) == 2 + len(changes)


def test_no_compiler(sources, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError, match=r"'no-such-compiler' was not found.*reference.*eager"):
        load_stub()


def test_a_failed_build_shows_the_compilers_words_and_can_be_retried(sources, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        wrap_compiler(tmp_path, patch, "echo out of memory; exit 1")
        with pytest.raises(build.BuildError, match=r'(?s)backend="reference".*out of memory'):
            load_stub()
    load_stub()
    assert build.library_path("portable").exists()


def test_a_library_that_is_cut_short_is_built_again(sources):
    load_stub()
    library = build.library_path("portable")
    whole = library.read_bytes()
    library.unlink()  # This process has mapped it.
    library.write_bytes(whole[: len(whole) // 2])
    load_stub()
    assert library.stat().st_size > len(whole) // 2


def test_a_cache_folder_that_cannot_be_made(sources, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(sources / "stub.cpp"))
    with pytest.raises(build.BuildError, match="TORCH_EXTENSIONS_DIR"):
        load_stub()


def test_a_build_waits_for_another_process_and_outlives_its_death(sources, tmp_path, monkeypatch):
    started = tmp_path / "started"
    code = (
        "import pathlib, sys; from mixpass.kernels.cpu import build; "
        "build.SOURCES = pathlib.Path(sys.argv[1]); build._load_library('portable')"
    )
    with monkeypatch.context() as patch:
        wrap_compiler(tmp_path, patch, f"touch {started}; sleep 5; exit 1")
        other = subprocess.Popen([sys.executable, "-c", code, str(sources)], start_new_session=True)
    while not started.exists():
        assert other.poll() is None
        time.sleep(0.02)
    with ThreadPoolExecutor() as pool:
        ours = pool.submit(load_stub)
        time.sleep(0.3)
        folders = list(build.library_path("portable").parent.glob("build-*"))
        os.killpg(other.pid, signal.SIGKILL)
        other.wait()
        ours.result(timeout=60)
    assert len(folders) == 1
    assert build.library_path("portable").exists()


def test_two_builds_at_once_compile_once(sources, tmp_path, monkeypatch):
    wrap_compiler(tmp_path, monkeypatch, f"echo compiled >> {tmp_path / 'log'}")
    with ThreadPoolExecutor() as pool:
        for loading in [pool.submit(load_stub) for _ in range(2)]:
            loading.result(timeout=60)
    assert (tmp_path / "log").read_text() == "compiled\n"
