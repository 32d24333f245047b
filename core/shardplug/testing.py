"""The test kit, which the bundled package `shardplug_testing` implements. See docs/testing.md."""

from typing import TYPE_CHECKING

import shardplug_testing

if TYPE_CHECKING:
    from shardplug_testing import *  # noqa: F403
else:
    __all__ = shardplug_testing.__all__

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(shardplug_testing, name)
