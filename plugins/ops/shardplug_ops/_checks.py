"""Errors that depend on a tensor's values.

A kernel raises only on the rank that holds the bad value, and that would break the group. So on the
CPU the ranks check together, and all raise. On an accelerator that would make the host wait, and a
compiled graph cannot ask the host. There a bad value fails an assertion, as in dense torch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import (
    Group,
    ShardedTensor,
    checksum,
    collectives,
    groups_of,
    op_name,
    rules,
    sharded_op,
)
from shardplug_ops._family import Op

Axes = Sequence[Group]
_INDICES = "the indices (a plain tensor must be the same on every rank; for others, use from_local)"


def check_range(
    what: str, x: Tensor, low: int, high: int, axes: Axes, error: type[Exception], message: str
) -> None:
    """Raise `error` unless all of `x` is from `low` to `high`. `{}` in the message is the value.

    `axes` are those of the whole call. Plain integers are indices, and must also be the same on
    every rank.
    """
    local = x.local_tensor() if isinstance(x, ShardedTensor) else x
    if local.is_meta:
        return
    are_indices = local is x and not x.is_floating_point()
    if not rules.is_readable(local):
        problem = f"{what}: a value is out of range. All must be from {low} to {high}"
        if x.dtype is torch.int32:  # torch would wrap a larger bound around
            low, high = max(low, -(2**31)), min(high, 2**31 - 1)
        assert_on_device((local >= low) & (local <= high), problem)
        if are_indices:
            compare_later(x, axes)
        return
    with collectives.agreeing(axes, what) as facts:
        for extreme in local.detach().aminmax() if local.numel() else ():
            if not low <= (value := extreme.item()) <= high:
                raise error(message.format(value))
        if are_indices:
            facts[_INDICES] = checksum(x)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Have an accelerator fail unless all of `condition` is true. The host does not wait."""
    torch._assert_async(condition.all(), message)


def compare_later(indices: Tensor, axes: Axes) -> None:
    """Have the spot checks make sure that plain integers are the same on every rank."""
    for axis in axes:
        if axis.spot_checks:
            axis.spot_checks.note_indices(indices)


def check_index(
    index: Tensor, dim: int, size: int, axes: Axes, error: type[Exception], negative: bool = False
) -> None:
    """Raise `error` unless `index` fits a dim of this size. `negative` ones count from its end."""
    if index.dtype not in (torch.int32, torch.int64) and index.numel():
        raise error(f"Expected dtype int32 or int64 for index, but got {index.dtype}")
    message = f"index {{}} is out of bounds for dimension {dim} with size {size}"
    check_range("indexing", index, -size if negative else 0, size - 1, axes, error, message)


def fallible(rule: Op, only_on_cpu: bool = False) -> Op:
    """Adapt a rule to an op whose kernel may reject the values in only some of the shards.

    With `only_on_cpu`, its other kernels raise nothing on the host, so the ranks need not meet.
    """

    def apply(op: Op, *rule_args: Any, priority: int = 0, **options: Any) -> Op:
        implementation = rule(op, *rule_args, **options)

        def together(types: Any, args: Any, kwargs: Any, process_group: Any) -> Any:
            may_raise = not only_on_cpu or all(x.is_cpu for x in rules.tensors_in((args, kwargs)))
            with collectives.agreeing(groups_of(args, kwargs) if may_raise else (), op_name(op)):
                return implementation(types, args, kwargs, process_group)

        vars(together)["dims"] = getattr(implementation, "dims", None)
        return sharded_op(op, priority=priority, mesh=True)(together)

    return apply
