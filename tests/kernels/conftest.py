"""A process either interprets Triton's kernels or compiles them, so the tests of each kind can be run apart."""

import pytest

from tests.kernels import interpreter


@pytest.fixture
def in_triton(monkeypatch):
    interpreter.install(monkeypatch)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "in_triton" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.interpreted)
