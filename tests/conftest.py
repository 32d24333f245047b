"""Settings for the whole suite. The `ranks` marker comes from shardplug's own pytest plugin."""

import os
import sys

import pytest

pytest_plugins = ["pytester"]


def pytest_configure():
    # A developer's own settings must not change what the tests see.
    for name in [name for name in os.environ if name.startswith("SHARDPLUG_")]:
        del os.environ[name]


@pytest.fixture
def no_world():
    """For a test that makes its own world, where an earlier one may have made a world of one."""
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()
