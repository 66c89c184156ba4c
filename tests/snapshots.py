"""Importing this skips a module of tests where expecttest is not installed."""

import pytest

assert_expected_inline = pytest.importorskip("expecttest").assert_expected_inline
