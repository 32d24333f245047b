import sys

import pytest
from tests.plugins.fakes import Site

# If it were first imported inside a test, it would keep that test's registry.
import shardplug._api  # noqa: F401
from shardplug._plugins import discovery
from shardplug._plugins.registry import Registry


@pytest.fixture
def registry(monkeypatch):
    """A registry that discovers nothing."""
    monkeypatch.setattr(discovery, "candidates", list)
    return _fresh_registry(monkeypatch)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder to install plugins in, with a registry that discovers only those."""
    installed = discovery.candidates

    def candidates():
        return [c for c in installed() if c.entry_point.module.startswith("fake_")]

    monkeypatch.setattr(discovery, "candidates", candidates)
    monkeypatch.syspath_prepend(tmp_path)
    site = Site(tmp_path)
    site.registry = _fresh_registry(monkeypatch)
    yield site
    for name in [name for name in sys.modules if name.startswith("fake_")]:
        del sys.modules[name]


def _fresh_registry(monkeypatch):
    registry = Registry()
    monkeypatch.setattr("shardplug._plugins.registry.registry", registry)
    return registry
