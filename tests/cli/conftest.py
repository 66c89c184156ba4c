import pytest

from mixpass.cli import loading, main
from tests import oracle
from tests.cli.support import byte_tokenizer


@pytest.fixture(scope="session")
def shared_engine():
    return oracle.exact(
        oracle.shared_model("deepseek_v3"), page_size=4, max_running_requests=2, enable_prefix_caching=True
    ).engine


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    oracle.one_layer().save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return str(path)


@pytest.fixture
def command(shared_engine, tmp_path, monkeypatch):
    """Runs a subcommand in `tmp_path`, with a model that is compiled already."""
    byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "load_model", lambda _: None)
    monkeypatch.setattr(loading, "compile_model", lambda *_: type("Compiled", (), {"engine": shared_engine}))
    yield lambda name, *flags: main([name, str(tmp_path), "--max-new-tokens", "6", *flags])
    shared_engine.run_until(lambda: not shared_engine.busy)
