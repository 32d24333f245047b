"""Tensor parallelism: splits the weights over one axis of a mesh, as `auto_plan` says."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

import shardplug
from shardplug import collectives, format_bytes, layout_of
from shardplug.errors import PlanError
from shardplug_parallel.axes import Axes, from_all


class Devices(NamedTuple):
    """What the user has said of the ranks. A list has a number for each of the mesh's ranks."""

    speeds: Sequence[float] | None
    memory: int | Sequence[int] | None

    def check(self, axes: Axes) -> None:
        """Raise if the numbers are bad, or of no use on this mesh. It sends nothing."""
        if self.speeds is None and self.memory is None:
            return
        count = axes.data.size * axes.context.size * axes.tensor.size
        shardplug.auto_plan(  # which checks the numbers, and has nothing to plan
            nn.Module(), world_size=count, speed_per_rank=self.speeds, memory_per_rank=self.memory
        )
        if axes.tensor.size == 1 and len(set(self.speeds or ())) > 1:
            raise ValueError(
                "speed_per_rank sets the ranks' shares of the tensor axis, which has one rank "
                "here. The batch and the tokens are always divided evenly. Leave it out, or "
                "give tensor more ranks"
            )


def split_weights(
    module: nn.Module,
    axes: Axes,
    src_rank: int | None,
    example_inputs: Any,
    devices: Devices,
    fully_shard: bool,
) -> None:
    """Plan the module for the tensor axis, and shard it. All tensor groups get the same plan."""
    group, parts = axes.tensor, axes.data.size if fully_shard else 1
    speeds, memory = (_least_by_place(each, axes) for each in devices)
    with collectives.agreeing(axes.in_use, "parallelize") as facts:
        try:
            plan = shardplug.auto_plan(
                module,
                group,
                example_inputs=example_inputs,
                speed_per_rank=speeds,
                memory_per_rank=memory and [each * parts for each in memory],
            )
        except PlanError as error:
            if error.closest is not None and parts > 1:
                error.add_note(f"These sizes are before fully_shard divides them by {parts}.")
            raise
        facts["the bytes that the plan gives each rank"] = plan.bytes_per_rank
    shardplug.shard_module(module, plan, src_rank, group)
    for x in module.parameters():
        if isinstance(x, shardplug.ShardedTensor) and group in shardplug.groups_of(x):
            shardplug.set_role(x, group, "compute")


def check_fit(module: nn.Module, axes: Axes, memory: int | Sequence[int]) -> None:
    """Raise on every rank if one holds more than its limit. The plan knows only the tensor axis."""
    limit, held = _own(memory, axes), 0
    for x in (*module.parameters(), *module.buffers()):
        if not shardplug.special_kind(x):  # a sparse tensor's shape does not give its size
            held += (
                layout.local_shape if (layout := layout_of(x)) else x.shape
            ).numel() * x.itemsize
    excess, rank = max(from_all((held - limit, _global_rank(axes)), axes))
    if excess > 0:
        raise PlanError(
            f"{type(module).__name__} does not fit: on rank {rank}, its parameters and buffers are "
            f"{format_bytes(excess)} over memory_per_rank. Raise the limit, give tensor more "
            "ranks, or pass fully_shard=True with more for data"
        )


def _least_by_place(values: Any, axes: Axes) -> list[Any] | None:
    """For each place on the tensor axis, the least value of the ranks that have that place."""
    if values is None:
        return None
    least = min(from_all(_own(values, axes), [axes.data, axes.context]))
    return list(axes.tensor.exchange(least))


def _own(values: Any, axes: Axes) -> Any:
    """This rank's value, from one for all or from a list in the order of the global ranks."""
    if not isinstance(values, Sequence):
        return values
    rank = _global_rank(axes)
    return values[sorted(from_all(rank, axes)).index(rank)]


def _global_rank(axes: Axes) -> int:
    return axes.tensor.ranks[axes.tensor.rank]
