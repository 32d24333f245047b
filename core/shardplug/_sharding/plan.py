"""A plan: printable data that says how to shard a module."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from shardplug._layout.specs import ChunkShardingSpec, EnumerableShardingSpec, ShardingSpec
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

    def __str__(self) -> str:
        rows = [(key, _describe(value)) for key, value in self.plan.items()]
        rows += [
            (key, f"output: {_describe(spec)}") for key, spec in (self.output_plan or {}).items()
        ]
        rows += [(key, "output: the local tensor") for key in self.return_local_tensor or ()]
        rows = [(key or "(root)", text) for key, text in rows]
        width = max((len(key) for key, _ in rows), default=0)
        return "\n".join(f"{key:{width}}  {text}" for key, text in rows) or "(nothing is sharded)"


class ShardingPlanner(ABC):
    """Writes a plan for a module."""

    @abstractmethod
    def build_plan(self, module: nn.Module) -> ShardingPlan:
        """The plan. Every rank must give the same one, and `module` must not change."""


def _describe(value: object) -> str:
    if isinstance(value, ChunkShardingSpec):
        return f"dim {value.dim} in chunks on {', '.join(value.placements)}"
    if isinstance(value, EnumerableShardingSpec):
        return ", ".join(f"{shard.shard_sizes} on {shard.placement}" for shard in value.shards)
    if isinstance(value, str):
        return f"the sharder {value!r}"
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)
