"""Shards a module by a plan, and writes plans from the installed sharders."""

from shardplug_modules.apply import shard_module, shard_parameter
from shardplug_modules.auto import auto_plan
from shardplug_modules.meta import keep_on_meta
from shardplug_modules.state import pre_load_state_dict_hook, state_dict_hook

__all__ = [
    "auto_plan",
    "keep_on_meta",
    "pre_load_state_dict_hook",
    "shard_module",
    "shard_parameter",
    "state_dict_hook",
]
