"""Run code on real ranks, and compare it with dense torch. See docs/testing.md."""

from shardplug.testing._pool import RankPool
from shardplug.testing._report import RankError

__all__ = ["RankError", "RankPool"]
