"""Shards a module by a plan, and writes plans from the installed sharders."""

from shardplug_modules.apply import shard_module, shard_parameter
from shardplug_modules.auto import auto_plan

__all__ = ["auto_plan", "shard_module", "shard_parameter"]
