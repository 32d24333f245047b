"""The test kit, which the bundled package `shardplug_testing` implements. See docs/testing.md."""

from importlib import import_module
from typing import TYPE_CHECKING

import shardplug_testing

__path__: list[str] = []  # so that Python asks `_moved` for the submodules that old pickles name

if TYPE_CHECKING:
    from shardplug_testing import *  # noqa: F403
else:
    __all__ = shardplug_testing.__all__

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(shardplug_testing, name)
        if name not in ("RankError", "RankPool"):  # those two must not import torch
            import_module("shardplug._api").keep_eager("shardplug_testing", [])
        return value
