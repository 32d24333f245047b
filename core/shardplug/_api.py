"""The public names, which `shardplug` hands out."""

from shardplug._collectives.counting import CollectiveCount, count_collectives
from shardplug._collectives.group import Group
from shardplug._collectives.transport import Transport
from shardplug._layout.layout import Layout
from shardplug._layout.metadata import Shard, ShardedTensorMetadata, ShardMetadata, TensorProperties
from shardplug._layout.specs import ChunkShardingSpec, EnumerableShardingSpec, ShardingSpec
from shardplug._layout.split import Split
from shardplug._plugins.marker import sharded_op
from shardplug._plugins.registry import register_plugin, unregister_plugin
from shardplug._plugins.spellings import op_name
from shardplug._runtime import group_of, init
from shardplug._sharder import Sharder
from shardplug.hookspecs import hookimpl

__all__ = [
    "ChunkShardingSpec",
    "CollectiveCount",
    "EnumerableShardingSpec",
    "Group",
    "Layout",
    "Shard",
    "ShardMetadata",
    "ShardedTensorMetadata",
    "Sharder",
    "ShardingSpec",
    "Split",
    "TensorProperties",
    "Transport",
    "count_collectives",
    "group_of",
    "hookimpl",
    "init",
    "op_name",
    "register_plugin",
    "sharded_op",
    "unregister_plugin",
]
