"""The functions that create sharded tensors. Every rank of the group makes the same call."""

from shardplug_creation.factories import empty, full, ones, rand, randn, zeros
from shardplug_creation.joining import from_local, init_from_local_shards
from shardplug_creation.random import random_like as random_like

__all__ = [
    "empty",
    "from_local",
    "full",
    "init_from_local_shards",
    "ones",
    "rand",
    "randn",
    "zeros",
]
