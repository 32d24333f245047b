"""Collectives for ops and sharders that move data themselves. See docs/collectives.md.

The differentiable ones, such as `all_gather`, come from the bundled tool `shardplug_collectives`.
"""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardplug import _api, _runtime, _torch
from shardplug._collectives.axes import agreeing
from shardplug._collectives.group import Group
from shardplug._collectives.pending import Pending
from shardplug._patches import ddp
from shardplug._tensor import buckets, moves
from shardplug._tensor.buckets import no_sync
from shardplug._tensor.gradient_sums import take_terms
from shardplug._tools import forward_the_rest

if TYPE_CHECKING:
    from shardplug_collectives import *  # noqa: F403
else:
    forward_the_rest(globals(), "shardplug_collectives")

# ruff: noqa: F405 (some of these are forwarded)
__all__ = [
    "Pending",
    "agreeing",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "bucket_gradients",
    "depend_on",
    "differentiable",
    "grid",
    "no_sync",
    "reduce_scatter",
    "send_receive",
    "shift",
    "start_all_gather",
    "start_all_reduce",
    "start_all_to_all",
    "start_broadcast",
    "start_reduce_scatter",
    "start_send_receive",
    "start_shift",
    "subgroup",
    "take_terms",
]


def differentiable(
    x: Tensor,
    group: Group,
    forward: Callable[[Tensor], Tensor],
    backward: Callable[[Tensor], Tensor],
) -> Tensor:
    """`forward(x)` as one node of autograd's graph, for a collective of your own over `group`.

    Both functions get plain tensors and return new ones. Unlike a custom Function, it is safe under
    selective checkpointing, and an error in its backward pass reaches the other ranks.
    """
    with _torch.as_local():
        return moves.move(x, group, forward, backward)


def bucket_gradients(module: torch.nn.Module) -> None:
    """From now on, sum the gradients of the module's parameters in buckets, as backward goes on.

    It changes how the sums travel, and not which are taken. Every rank makes the same call.
    """
    slots = _torch.parameter_slots(module)
    new = [x for x in slots if x is not None and buckets.MARK not in vars(x)]
    # FSDP collects a layer's gradients right after its backward, before buckets have delivered.
    may_wait = new and not _torch.is_under_fsdp(module)
    for x in new:
        # DistributedDataParallel reads `.grad` in C++, and would miss a sum that is put off.
        vars(x)[buckets.MARK] = may_wait and not ddp.is_held(x)


def subgroup(group: Group, parts: Iterable[Iterable[int]]) -> Group:
    """Divide the group's ranks into parts, and return the group of the part that holds this rank.

    Every rank passes the same parts, and a part keeps its ranks in the group's order. Only the
    first call for these parts communicates.
    """
    group = _runtime.group_of(group)
    with group.reporting():
        division = tuple(sorted(tuple(sorted(map(operator.index, part))) for part in parts))
        if sorted(itertools.chain(*division)) != list(range(group.size)):
            raise ValueError(
                f"the parts must hold each of the group's ranks, 0 to {group.size - 1}, exactly "
                f"once, but are {list(map(list, division))}"
            )
    return _runtime.subgroup(group, division)


def grid(group: Group, rows: int, columns: int) -> tuple[Group, Group]:
    """Lay the ranks out row by row, and return the groups of this rank's row and its column.

    So this rank is in row `column.rank` and in column `row.rank`.
    """
    group = _runtime.group_of(group)
    with group.reporting():
        if operator.index(rows) < 1 or rows * operator.index(columns) != group.size:
            raise ValueError(f"a group of {group.size} ranks is no grid of {rows} x {columns}")
    by_row = [range(row * columns, (row + 1) * columns) for row in range(rows)]
    return subgroup(group, by_row), subgroup(group, zip(*by_row, strict=True))


_api.keep_eager(__name__, [globals()[name] for name in __all__ if name in globals()])
