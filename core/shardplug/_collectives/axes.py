"""Several groups at once, as the axes of a mesh."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._layout.ranks import in_order
from shardplug.errors import WaitWarning

Axes = tuple[Group, ...]


def mesh_of(action: str, groups: Iterable[Group]) -> Axes:
    """The groups in order. Raises unless each two are like a row and a column of a grid.

    The ranks compare a pair of groups only when they first use it.
    """
    axes = in_order(groups)
    for first, second in itertools.combinations(axes, 2):
        if second not in first._crosses:
            _require_crossing(action, first, second)
            first._crosses.add(second)
    return axes


def _require_crossing(action: str, first: Group, second: Group) -> None:
    problem = (
        f"cannot {action} across different process groups, of ranks {list(first.ranks)} and "
        f"{list(second.ranks)}"
    )
    if len({*first.ranks} & {*second.ranks}) > 1:
        raise ValueError(
            f"{problem}; take full_tensor() of one operand first. Groups can be combined only if "
            "they are the axes of a mesh, which share just one rank"
        )
    if first._native.name == "fake":  # torch's stand-in for a large job has no other ranks to ask
        return
    # Ranks that disagree on which group is first must not wait for each other in different ones.
    pair = sorted((first, second), key=lambda group: (group.size, _gap(group)))
    with _torch.without_modes():
        rows = pair[0].exchange([pair[0] is first, pair[1].ranks])
        columns = pair[1].exchange([pair[0] is first, pair[0].ranks])
    if [list(line) for line in zip(*(row for _, row in rows), strict=False)] != [
        column for _, column in columns
    ]:
        raise ValueError(f"{problem}, since the other ranks' groups do not make a grid with them")
    if len({is_first for is_first, _ in rows + columns}) > 1:
        raise ValueError(
            f"{problem}, since the ranks first used them in different orders. Call "
            "shardplug.group_of on each axis, in one order on all ranks"
        )


def _gap(group: Group) -> int:
    return max(group.ranks) - min(group.ranks)


@contextmanager
def agreeing(
    groups: Iterable[Group], what: str, *, slow: bool = False, **options: Any
) -> Iterator[dict[str, Any]]:
    """`Group.agreeing` over several axes: the block passes or fails on all ranks of the mesh.

    `slow` is for a block that takes some ranks long, such as writing a file. The ranks then meet
    before it, so a wait after it is no mistake and gives no `WaitWarning`.
    """
    axes, facts = in_order(groups), dict[str, Any]()
    with ExitStack() as stack:
        if slow:
            on_any_rank(axes, False)
            stack.enter_context(warnings.catch_warnings(action="ignore", category=WaitWarning))
        by_axis = [stack.enter_context(axis.agreeing(what, **options)) for axis in axes]
        yield facts
        for each in by_axis:
            each.update(facts)


def on_any_rank(axes: Axes, flag: bool) -> bool:
    """Whether `flag` is true on some rank of the mesh."""
    for axis in axes:
        flag = any(axis.exchange(flag))
    return flag


def report_error(axes: Axes, error: BaseException) -> None:
    """`Group.report_error` on each axis."""
    for axis in axes:
        axis.report_error(error)
