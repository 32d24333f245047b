"""Shows which ops ran on sharded tensors, and which rank holds what. See docs/debugging.md."""

from shardplug_debug._picture import picture
from shardplug_debug._trace import trace

__all__ = ["picture", "trace"]
