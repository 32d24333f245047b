"""Shows which ops ran, what they sent and which rank holds what. See docs/debugging.md."""

from shardplug_debug._counting import CollectiveCount, count_collectives
from shardplug_debug._picture import picture
from shardplug_debug._trace import trace

__all__ = ["CollectiveCount", "count_collectives", "picture", "trace"]
