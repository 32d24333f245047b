"""Run code on real ranks, and compare it with dense torch. See docs/testing.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from shardplug_testing._pool import RankPool
from shardplug_testing._report import RankError

__all__ = ["RankError", "RankPool", "assert_collectives", "assert_equals_dense", "sample_specs"]

if TYPE_CHECKING:
    from shardplug_testing._asserts import assert_collectives, assert_equals_dense
    from shardplug_testing._sweep import sample_specs
else:

    def __getattr__(name: str) -> object:
        # These need torch, and pytest imports this package in every run.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "_sweep" if name == "sample_specs" else "_asserts"
        return getattr(import_module(f"{__name__}.{module}"), name)
