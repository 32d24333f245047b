"""Settings for the whole suite. The `ranks` marker comes from shardplug's own pytest plugin."""

import os

pytest_plugins = ["pytester"]


def pytest_configure():
    # A developer's own settings must not change what the tests see.
    for name in [name for name in os.environ if name.startswith("SHARDPLUG_")]:
        del os.environ[name]
