"""Whole sharded ops from a line each, and the tools for ops that need more.

A rule says which dims of an op may be split. From that, shardplug aligns the operands by the
cheapest move, runs the dense op on the local tensors, and gets the gradients right. Each rule
returns a function marked by `sharded_op`, to be bound to a name in a plugin.
"""

from typing import TYPE_CHECKING

from shardplug._layout.caches import cached
from shardplug._streams import is_capturing, is_readable
from shardplug._tensor.calls import (
    container_items,
    find_tensors,
    map_tensors,
    replace_tensors,
    tensors_in,
    written,
)
from shardplug._tensor.gathered import run_gathered
from shardplug._tensor.guards import guarded_copy, note_write, write_stamp
from shardplug._tensor.one_axis import announce_fallback, on_one_axis
from shardplug._tensor.runners import Runner
from shardplug._tools import forward_the_rest
from shardplug.rules._dims import Dims, Label, Ratio, broadcast
from shardplug.rules._kinds import along, batched, composite, einsum, elementwise, labelled, lift
from shardplug.rules._views import View, view

if TYPE_CHECKING:
    from shardplug_creation import random_like
else:
    forward_the_rest(globals(), "shardplug_creation")

__all__ = [
    "Dims",
    "Label",
    "Ratio",
    "Runner",
    "View",
    "along",
    "announce_fallback",
    "batched",
    "broadcast",
    "cached",
    "composite",
    "container_items",
    "einsum",
    "elementwise",
    "find_tensors",
    "guarded_copy",
    "is_capturing",
    "is_readable",
    "labelled",
    "lift",
    "map_tensors",
    "note_write",
    "on_one_axis",
    "random_like",
    "replace_tensors",
    "run_gathered",
    "tensors_in",
    "view",
    "write_stamp",
    "written",
]
