"""The plain operands of a sharded op, which must be the same on every rank.

On a mesh, so must the parts of a sharded operand be, along each axis that does not cut it.
"""

import functools
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives.axes import Axes
from shardplug._collectives.group import Group
from shardplug._drift.checks import Watcher
from shardplug._drift.fingerprint import checksum
from shardplug._plugins.spellings import op_name
from shardplug._tensor.calls import Args, Kwargs, tensors_in, written
from shardplug._tensor.sharded import ShardedTensor

# These take only the shape, dtype or device of a plain tensor, whose values may be anything.
_READ_NO_VALUES = {
    getattr(Tensor, name)
    for name in ("to", "type_as", "view_as", "reshape_as", "expand_as", "resize_as_", "resize_as")
} | {value for name, value in vars(Tensor.__base__).items() if name.startswith("new")}
# The first operand of these is often `torch.empty`, as they may overwrite all of it.
_OVERWRITE_FIRST = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("scatter", "index_copy", "index_put", "masked_scatter", "slice_scatter", "put")
}


def read_by(func: Any, args: Args, kwargs: Kwargs, axis: Group | None = None) -> list[Tensor]:
    """The tensors whose values a call reads, and that are plain or replicated over `axis`."""
    # With `beta=0`, `baddbmm` and its kin ignore their first operand, and models leave it empty.
    if func in _OVERWRITE_FIRST or (type(beta := kwargs.get("beta")) in (int, float) and not beta):
        args, kwargs = args[1:], {name: x for name, x in kwargs.items() if name != "input"}
    tensors = () if func in _READ_NO_VALUES else tensors_in((args, kwargs))
    plain = [x for x in tensors if _is_replicated(x, axis)]
    outputs = {id(x) for x in written(func, args, kwargs)} if plain else ()
    return [x for x in plain if id(x) not in outputs]


def _is_replicated(x: Tensor, axis: Group | None) -> bool:
    return not isinstance(x, ShardedTensor) or (axis is not None and axis not in x._layout.groups)


class _OnEachAxis(NamedTuple):
    """The Watchers of a call on a mesh. Each runs down its own countdown."""

    watchers: list[Watcher]
    skip: list[int]

    def __call__(self, args: Args, kwargs: Kwargs) -> None:
        for each in self.watchers:
            each(args, kwargs)


Watchers = Watcher | _OnEachAxis


def watchers(func: Any, args: Args, kwargs: Kwargs, axes: Axes) -> Watchers | None:
    """What watches calls like this one, or None if the spot checks have nothing to compare."""
    found = [each for axis in axes if (each := _watcher(func, args, kwargs, axis))]
    return _OnEachAxis(found, [0]) if len(found) > 1 else next(iter(found), None)


def _watcher(func: Any, args: Args, kwargs: Kwargs, axis: Group) -> Watcher | None:
    if axis.spot_checks is None or not (plain := read_by(func, args, kwargs, axis)):
        return None
    ids = set(map(id, plain))
    values = (*args, *kwargs.values())
    places = [at for at, value in enumerate(values) if ids.intersection(map(id, tensors_in(value)))]
    device = next(x.device for x in tensors_in(values) if isinstance(x, ShardedTensor))
    return Watcher(axis.spot_checks, func, device, functools.partial(_copies_in, axis), places)


def _copies_in(axis: Group, values: Any) -> list[Tensor]:
    """This rank's copy of each tensor that is replicated over the axis."""
    return [_local(x) for x in tensors_in(list(values)) if _is_replicated(x, axis)]


def _local(x: Tensor) -> Tensor:
    if not isinstance(x, ShardedTensor):
        return x
    with _torch.without_modes():
        return x.detach()


def compare_exactly(func: Any, args: Args, kwargs: Kwargs, axes: Axes) -> None:
    """Raise on every rank unless all copies of each operand have the same bits."""
    hint = "plain tensors must be the same on every rank; for data that differs, use from_local"
    with ExitStack() as stack:  # an axis that fails then fails those around it
        for axis in axes:
            if plain := {id(x) for x in read_by(func, args, kwargs, axis) if not x.is_meta}:
                facts = stack.enter_context(axis.agreeing(f"{op_name(func)} ({hint})"))
                for index, x in enumerate(tensors_in((args, kwargs))):
                    if id(x) in plain:
                        facts[f"plain operand {index}"] = checksum(_local(x))
