"""Compares the plain parameters that a module gets after it is sharded, which were not broadcast.

The checks of operands can miss them. A LoRA layer's weights never enter a sharded op. Only its
output does, and that starts as zeros on every rank.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._drift import fingerprint
from shardplug._modules import rank_local_modules
from shardplug.errors import MismatchError


class KnownParameters:
    """Which of a sharded root's parameters need no comparison. It is an attribute of that root."""

    def __init__(self, exempt: Iterable[str] = ()) -> None:
        self.exempt = frozenset(exempt)
        """The paths of those that a sharder made, which may be meant to differ by rank."""
        self._ids: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownParameters, (self.exempt,)  # a copy of the root has other parameters

    def accept_all(self, root: nn.Module) -> None:
        """Assume that the root's present parameters are the same on every rank."""
        self._ids = _torch.parameter_ids(root)

    def new_ones(self, root: nn.Module) -> dict[str, Tensor]:
        """Return the plain parameters that were added since `accept_all`, by path."""
        if self._ids.issuperset(_torch.parameter_ids(root)):
            return {}
        rank_local = rank_local_modules(root).values()
        skipped = self._ids | {id(x) for module in rank_local for x in module.parameters()}
        new: dict[str, Tensor] = {
            path: x
            for path, x in root.named_parameters()
            if id(x) not in skipped and path not in self.exempt and fingerprint.can_read(x)
        }
        if not new:
            self.accept_all(root)
        return new


def compare(roots: Mapping[int, Mapping[str, Tensor]], group: Group) -> None:
    """Raise on every rank if a parameter that they all have, in the same root, differs."""
    mine = {
        f"{number} {path}": fingerprint.fingerprint(x).tolist()
        for number, parameters in roots.items()
        for path, x in parameters.items()
    }
    first, *others = group.exchange(mine)
    for rank, theirs in enumerate(others, 1):
        for key in (key for key in first if key in theirs):
            if how := fingerprint.difference(first[key], theirs[key]):
                raise MismatchError(
                    f"the ranks have drifted apart: the plain parameter {key.partition(' ')[2]!r} "
                    f"came after sharding, and differs between ranks 0 and {rank} {how}. Seed "
                    "torch alike on all ranks before you make it, or call shard_module(model, "
                    "ShardingPlan({})), which gives every rank the first one's values"
                )
