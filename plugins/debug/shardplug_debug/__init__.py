"""Shows which ops ran and which rank holds what, and verifies a program against dense torch.

See docs/debugging.md and docs/verifying.md.
"""

from shardplug_debug._counting import CollectiveCount, count_collectives
from shardplug_debug._picture import picture
from shardplug_debug._trace import trace
from shardplug_debug._verify import verify

__all__ = ["CollectiveCount", "count_collectives", "picture", "trace", "verify"]
