"""The base class of sharders. It is apart from `_sharding` so that `hookspecs` can name it."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import nn
from torch.distributed import ProcessGroup

from shardplug._layout.budget import Budget
from shardplug._plan import ShardingPlan


class Sharder(ABC):
    """Shards one module, with everything under it.

    A plan holds an instance. A plugin offers the class, and then sets `name`: a plan that uses the
    name builds it with the `process_group` and `src_rank` that `shard_module` was given.
    """

    name: ClassVar[str]
    #: Classes, or their names ("LlamaMLP", or with the module path), which need no import.
    module_types: ClassVar[tuple[type[nn.Module] | str, ...]] = ()
    #: The highest wins, among sharders with the same name or that accept the same module.
    priority: ClassVar[int] = 0
    #: Whether it makes rank-local modules. If so, `auto_plan` uses no other kind beside it.
    rank_local: ClassVar[bool] = False

    # Also on the class, for a subclass whose __init__ does not call this one.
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
        """For `auto_plan`: a plan for a module that it accepts, or None to pass.

        The key "" is `module` itself. It must not change `module`, communicate or need ranks.
        """
        return ShardingPlan({"": self.name})

    @abstractmethod
    def shard(self, module: nn.Module) -> nn.Module:
        """Shard `module` on every rank. Returns it, or a new module to take its place."""
