"""Which ranks share a model, and which of them hold copies of one value."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor

import shardplug
from shardplug import Group
from shardplug.rules import replace_tensors

sharing: WeakSet[Group] = WeakSet()
"""The groups whose ranks work on the same batches."""


def note_groups(groups: Iterable[Group]) -> None:
    """Note that the ranks of each group work on the same batches."""
    sharing.update(group for group in groups if group.size > 1)


class Comparison(NamedTuple):
    copies: set[int]
    """The global ranks whose value repeats that of an earlier rank with the same batches."""
    differs: bool
    """Whether the value differs within one of the groups."""


def compare(value: Any) -> Comparison:
    """Compare nested tensors and plain values. Every rank of the job makes the call."""

    def digest(x: Tensor) -> Any:
        return x.shape if shardplug.layout_of(x) else shardplug.checksum(shardplug.full_tensor(x))

    mine = zlib.crc32(ascii(replace_tensors(value, digest)).encode())
    reports = shardplug.group_of().exchange([mine, [sorted(group.ranks) for group in sharing]])
    groups = {tuple(ranks) for _, each in reports for ranks in each}
    alike = [ranks for ranks in groups if len({reports[rank][0] for rank in ranks}) == 1]
    return Comparison({rank for ranks in alike for rank in ranks[1:]}, len(alike) < len(groups))
