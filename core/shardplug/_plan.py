"""Plans and sharders. They share a file because plans hold sharders, and sharders propose plans."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import nn
from torch.distributed import ProcessGroup

from shardplug._layout.budget import Budget
from shardplug._layout.specs import ChunkShardingSpec, EnumerableShardingSpec, ShardingSpec
from shardplug._text import format_bytes, format_table


@dataclass
class ShardingPlan:
    """How to shard a module. Keys are dotted paths, in which `*` stands for any one part."""

    plan: Mapping[str, ShardingSpec | Sharder | str]
    """A spec for a parameter or buffer. A sharder, or a registered one's name, for a submodule."""
    output_plan: Mapping[str, ShardingSpec | None] | None = None
    """The spec to which a module's output is resharded, or None to gather it. The root is ""."""
    return_local_tensor: Sequence[str] | None = None
    """The modules that return this rank's part of a sharded output, as a plain tensor."""
    notes: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Remarks for the reader, by path, such as why a parameter stays whole."""
    bytes_per_rank: Sequence[int] | None = field(default=None, kw_only=True)
    """The bytes that each rank will hold, if the plan's author worked that out."""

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
        """Return the same plan on every rank, without changing `module`."""


class Sharder(ABC):
    """Shards one module, with everything under it.

    A plan can hold an instance, or the `name` of a class that a plugin offers. `shard_module` then
    builds that class with its own `process_group` and `src_rank`.
    """

    name: ClassVar[str]
    #: The module classes that it suits. A name, such as "LlamaMLP", saves importing the class.
    module_types: ClassVar[tuple[type[nn.Module] | str, ...]] = ()
    #: The highest wins, among sharders with the same name or that accept the same module.
    priority: ClassVar[int] = 0
    #: Whether it makes rank-local modules. If so, `auto_plan` uses no other kind beside it.
    rank_local: ClassVar[bool] = False

    # These defaults serve a subclass whose __init__ does not call this one.
    process_group: ProcessGroup | None = None
    src_rank: int | None = 0

    def __init__(self, process_group: ProcessGroup | None = None, src_rank: int | None = 0) -> None:
        self.process_group = process_group
        self.src_rank = src_rank

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        """Whether this sharder knows how to shard `module`: by default, one of `module_types`."""
        return any(
            wanted in (kind, kind.__qualname__, f"{kind.__module__}.{kind.__qualname__}")
            for kind in type(module).__mro__
            for wanted in cls.module_types
        )

    def propose(self, module: nn.Module, budget: Budget) -> ShardingPlan | None:
        """Give `auto_plan` a plan for a module that this sharder accepts, or None to decline.

        The key "" is `module` itself. It must not change `module`, communicate or need ranks.
        """
        return ShardingPlan({"": self.name})

    @abstractmethod
    def shard(self, module: nn.Module) -> nn.Module:
        """Shard `module` on every rank. Return it, or a new module to take its place."""


def _describe(value: object) -> str:
    """Describe a spec, a sharder or a sharder's name in one line."""
    if value is None:
        return "gathered"
    if isinstance(value, ChunkShardingSpec):
        return f"dim {value.dim} in chunks on {', '.join(value.placements)}"
    if isinstance(value, EnumerableShardingSpec):
        shape, shards = value.shape, value.shards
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
