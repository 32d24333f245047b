"""The plain operands of a sharded op, which must be the same on every rank."""

from typing import Any

import torch
from torch import Tensor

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


def read_by(func: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The plain tensors whose values a call reads."""
    # With `beta=0`, `baddbmm` and its kin ignore their first operand, and models leave it empty.
    if func in _OVERWRITE_FIRST or (type(beta := kwargs.get("beta")) in (int, float) and not beta):
        args, kwargs = args[1:], {name: x for name, x in kwargs.items() if name != "input"}
    tensors = () if func in _READ_NO_VALUES else tensors_in((args, kwargs))
    plain = [x for x in tensors if not isinstance(x, ShardedTensor)]
    outputs = {id(x) for x in written(func, args, kwargs)} if plain else ()
    return [x for x in plain if id(x) not in outputs]


def watcher(func: Any, args: Args, kwargs: Kwargs, group: Group) -> Watcher | None:
    """The Watcher for calls like this one, or None if the spot checks have nothing to compare."""
    if group.spot_checks is None or not (plain := read_by(func, args, kwargs)):
        return None
    ids = set(map(id, plain))
    values = (*args, *kwargs.values())
    places = [at for at, value in enumerate(values) if ids.intersection(map(id, tensors_in(value)))]
    device = next(x.device for x in tensors_in(values) if isinstance(x, ShardedTensor))
    return Watcher(group.spot_checks, func, device, _plain_in, places)


def _plain_in(values: Any) -> list[Tensor]:
    return [x for x in tensors_in(list(values)) if not isinstance(x, ShardedTensor)]


def compare_exactly(func: Any, args: Args, kwargs: Kwargs, group: Group) -> None:
    """Raise on every rank unless all have the same bits in each plain operand."""
    plain = {id(x) for x in read_by(func, args, kwargs) if not x.is_meta}
    tensors = enumerate(tensors_in((args, kwargs)))
    if sums := {f"plain operand {index}": checksum(x) for index, x in tensors if id(x) in plain}:
        hint = "plain tensors must be the same on every rank; for data that differs, use from_local"
        with group.agreeing(f"{op_name(func)} ({hint})") as facts:
            facts.update(sums)
