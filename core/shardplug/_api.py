"""The core's public names, which `shardplug` hands out."""

from shardplug import _patches
from shardplug._checkpoint import load, save
from shardplug._collectives.group import Group
from shardplug._collectives.transport import Transport
from shardplug._drift.fingerprint import checksum
from shardplug._layout.boxes import Box, BoxTree
from shardplug._layout.budget import Budget
from shardplug._layout.layout import Layout
from shardplug._layout.metadata import Shard, ShardedTensorMetadata, ShardMetadata, TensorProperties
from shardplug._layout.ranks import Ranks
from shardplug._layout.specs import ChunkShardingSpec, EnumerableShardingSpec, ShardingSpec
from shardplug._layout.split import Split
from shardplug._modules import rank_local_modules
from shardplug._patches.compiling import keep_eager
from shardplug._patches.self_test import check_torch
from shardplug._plan import Sharder, ShardingPlan, ShardingPlanner
from shardplug._plugins.commands import read_commands
from shardplug._plugins.marker import sharded_op
from shardplug._plugins.registry import op_table, register_plugin, unregister_plugin
from shardplug._plugins.spellings import op_name
from shardplug._plugins.table import Implementation, OpTable, Plugin
from shardplug._runtime import group_of, groups_in_use, init
from shardplug._shardable import check_shardable
from shardplug._tensor import dispatch, shortcuts
from shardplug._tensor.nesting import call_next
from shardplug._tensor.observers import Call, Observer
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.placing import agreed_layout, special_kind
from shardplug._tensor.scatter import shard_tensor
from shardplug._tensor.sharded import (
    ShardedTensor,
    from_layout,
    full_tensor,
    groups_of,
    layout_of,
    pending_groups,
    replicated,
    reshard,
    set_role,
    to_local,
    unshard,
)
from shardplug._tensor.states import cut_state, gather_state
from shardplug._text import format_bytes, format_ranks, format_table
from shardplug._torch import when_imported, without_modes
from shardplug.hookspecs import hookimpl, require_api

__all__ = [
    "Box",
    "BoxTree",
    "Budget",
    "Call",
    "ChunkShardingSpec",
    "EnumerableShardingSpec",
    "Group",
    "Implementation",
    "Layout",
    "Observer",
    "OpTable",
    "PartialTensor",
    "Plugin",
    "Ranks",
    "Shard",
    "ShardMetadata",
    "ShardedTensor",
    "ShardedTensorMetadata",
    "Sharder",
    "ShardingPlan",
    "ShardingPlanner",
    "ShardingSpec",
    "Split",
    "TensorProperties",
    "Transport",
    "agreed_layout",
    "call_next",
    "check_shardable",
    "check_torch",
    "checksum",
    "cut_state",
    "format_bytes",
    "format_ranks",
    "format_table",
    "from_layout",
    "full_tensor",
    "gather_state",
    "group_of",
    "groups_in_use",
    "groups_of",
    "hookimpl",
    "init",
    "layout_of",
    "load",
    "op_name",
    "op_table",
    "pending_groups",
    "rank_local_modules",
    "read_commands",
    "register_plugin",
    "replicated",
    "require_api",
    "reshard",
    "save",
    "set_role",
    "shard_tensor",
    "sharded_op",
    "special_kind",
    "to_local",
    "unregister_plugin",
    "unshard",
    "when_imported",
    "without_modes",
]

dispatch.install()
shortcuts.install()
_patches.install()
keep_eager("shardplug", [globals()[name] for name in __all__])
