"""The public names, which `shardplug` hands out."""

from shardplug._collectives.counting import CollectiveCount, count_collectives
from shardplug._collectives.group import Group
from shardplug._collectives.transport import Transport

__all__ = [
    "CollectiveCount",
    "Group",
    "Transport",
    "count_collectives",
]
