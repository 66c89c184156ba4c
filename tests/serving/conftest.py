import warnings

import pytest

from tests.serving.support import serving


@pytest.fixture(scope="package")
def served():
    with serving(max_running_requests=4, enable_prefix_caching=True) as server:
        yield server


@pytest.fixture(autouse=True)
def a_slow_machine_adds_no_event(monkeypatch):
    monkeypatch.setattr("mixpass.serving.server.QUIET_SECONDS", 600)


@pytest.fixture(autouse=True)
def completions_are_deprecated_only_at_openai():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
