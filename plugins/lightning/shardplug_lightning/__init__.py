"""A strategy that runs shardplug's sharded models in Lightning's Trainer and in Fabric."""

from shardplug_lightning._strategy import ShardplugStrategy

__all__ = ["ShardplugStrategy"]
