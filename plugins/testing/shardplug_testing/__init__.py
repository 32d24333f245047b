"""Run code on real ranks, and compare it with dense torch. See docs/testing.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from shardplug_testing._pool import RankPool
from shardplug_testing._report import RankError

__all__ = [
    "CheckResult",
    "Checker",
    "RankError",
    "RankPool",
    "assert_collectives",
    "assert_equals_dense",
    "assert_raises_like_dense",
    "sample_layouts",
    "sample_specs",
    "sim",
]
# These need torch, so they load on first use: pytest imports this package in every run.
_MODULES = {
    "CheckResult": "_check.result",
    "Checker": "_check.checker",
    **dict.fromkeys(("assert_collectives", "assert_equals_dense"), "_asserts"),
    "assert_raises_like_dense": "_asserts",
    **dict.fromkeys(("sample_layouts", "sample_specs"), "_sweep"),
}

if TYPE_CHECKING:
    from shardplug_testing import sim
    from shardplug_testing._asserts import (
        assert_collectives,
        assert_equals_dense,
        assert_raises_like_dense,
    )
    from shardplug_testing._check.checker import Checker
    from shardplug_testing._check.result import CheckResult
    from shardplug_testing._sweep import sample_layouts, sample_specs
else:

    def __getattr__(name: str) -> object:
        if name == "sim":
            return import_module(f"{__name__}.sim")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
