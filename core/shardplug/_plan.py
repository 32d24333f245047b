"""A plan: printable data that says how to shard a module."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import nn

from shardplug._layout.specs import ChunkShardingSpec, EnumerableShardingSpec, ShardingSpec
from shardplug._layout.tiling import bounding_shape
from shardplug._text import format_bytes, format_table

if TYPE_CHECKING:
    from shardplug._sharder import Sharder


@dataclass
class ShardingPlan:
    """How to shard a module. Keys are dotted paths, in which `*` stands for any one part."""

    plan: Mapping[str, ShardingSpec | Sharder | str]
    """A spec for a parameter or buffer. A sharder, or a registered one's name, for a submodule."""
    output_plan: Mapping[str, ShardingSpec] | None = None
    """The spec to which a module's output is resharded. The root's path is ""."""
    return_local_tensor: Sequence[str] | None = None
    """The modules that return this rank's part of a sharded output, as a plain tensor."""
    notes: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Remarks for the reader, by path, such as why a parameter stays whole."""
    bytes_per_rank: Sequence[int] | None = field(default=None, kw_only=True)
    """What each rank will hold, if the plan's author worked that out."""

    def __str__(self) -> str:
        rows = [(key, _describe(value)) for key, value in self.plan.items()]
        rows += [
            (key, f"output: {_describe(spec)}") for key, spec in (self.output_plan or {}).items()
        ]
        rows += [(key, "output: the local tensor") for key in self.return_local_tensor or ()]
        rows += [
            (key, f"replicated: {note}" if key and key not in self.plan else note)
            for key, note in self.notes.items()
        ]
        if self.bytes_per_rank is not None:
            rows.append(("(each rank)", ", ".join(map(format_bytes, self.bytes_per_rank))))
        table = format_table([(key or "(root)", text) for key, text in rows])
        return table or "(nothing is sharded)"


class ShardingPlanner(ABC):
    """Writes a plan for a module."""

    @abstractmethod
    def build_plan(self, module: nn.Module) -> ShardingPlan:
        """The plan. Every rank must give the same one, and `module` must not change."""


def _describe(value: object) -> str:
    """A spec, a sharder or a sharder's name, in one line."""
    if isinstance(value, ChunkShardingSpec):
        return f"dim {value.dim} in chunks on {', '.join(value.placements)}"
    if isinstance(value, EnumerableShardingSpec):
        shape, shards = bounding_shape(value.shards), value.shards
        cut = {d for x in shards for d, size in enumerate(shape) if x.shard_sizes[d] != size}
        if len(cut) == 1:
            dim = cut.pop()
            ordered = sorted(shards, key=lambda shard: shard.shard_offsets[dim])
            runs = [f"{x.shard_sizes[dim]} on {x.placement}" for x in ordered[:12]]
            more = ", ..." if len(shards) > 12 else ""
            return f"dim {dim}: {', '.join(runs)}{more}"
        return ", ".join(f"{shard.shard_sizes} on {shard.placement}" for shard in value.shards)
    if isinstance(value, str):
        return f"the sharder {value!r}"
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)
