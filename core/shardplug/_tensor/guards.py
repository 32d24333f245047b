"""Views that had to be copies, guarded so that they never silently differ from their base."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._tensor.calls import Args, Kwargs, tensors_in, written
from shardplug._tensor.sharded import ShardedTensor, tag
from shardplug.errors import AliasError

WriteBack = Callable[[ShardedTensor], object]

# Until some copy has to follow its base, writes need not be counted.
_counting = False


def count_writes() -> None:
    """Count writes from now on, so that `stamp` shows them."""
    global _counting
    _counting = True


def note_writes(func: Any, args: Args, kwargs: Kwargs) -> None:
    """Count a call's writes on the storage, since autograd misses some, as those to `.data`."""
    for tensor in written(func, args, kwargs) if _counting else ():
        note_write(tensor)


def note_write(tensor: Tensor) -> None:
    """Say that a tensor was written without dispatch, so that its guarded copies notice."""
    if _counting and isinstance(tensor, ShardedTensor):
        with _torch.as_local():
            storage: Any = tensor.untyped_storage()
        storage.shardplug_writes = getattr(storage, "shardplug_writes", 0) + 1


def stamp(tensor: Tensor) -> tuple[object, ...]:
    """A value that changes whenever a tensor is written, or is given other memory."""
    with _torch.as_local():
        storage = tensor.untyped_storage()
        return _torch.version(tensor), storage, getattr(storage, "shardplug_writes", 0)


def write_stamp(tensor: Tensor) -> object:
    """A value that differs from a later one if a sharded tensor is written, even by `.data`."""
    count_writes()
    return stamp(tensor)


class _Guard:
    """Links a copy to the base of which it should have been a view."""

    def __init__(
        self, copy: ShardedTensor, base: ShardedTensor, name: str, write_back: WriteBack | None
    ) -> None:
        self.copy, self.base, self.name, self.write_back = copy, base, name, write_back
        self.stamps = stamp(copy), stamp(base)

    def check(self) -> None:
        """Raise if the copy no longer holds what a view would."""
        if isinstance(self.base, GuardedTensor):
            self.base._guard.check()
        if (stamp(self.copy), stamp(self.base)) != self.stamps:
            raise AliasError(
                f"{self.name} could not be a view of these shards, so it is a copy, and the copy "
                "or its base has been written since. Take the view again, or clone() it at once"
            )

    def pass_on(self, tracked: bool) -> None:
        """If the copy has just been written, write the base too, with autograd if `tracked`."""
        if stamp(self.copy) == self.stamps[0]:
            return
        if self.write_back is None:
            raise AliasError(
                f"cannot write through {self.name}: it could not be a view of these shards. "
                "Write to its base, or to a clone()"
            )
        with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
            self.write_back(self.copy)
        self.stamps = stamp(self.copy), stamp(self.base)


class GuardedTensor(ShardedTensor):
    """A guarded copy, or a view of one. Torch dispatches to a subclass before its parent."""

    is_guarded_copy = True
    _guard: _Guard


def guarded_copy(
    copy: ShardedTensor, base: ShardedTensor, name: str, write_back: WriteBack | None = None
) -> ShardedTensor:
    """Let a new tensor stand for the view `name` of `base`, where no true alias is possible.

    After a write to it, `write_back(copy)` must update the base; with none, the write raises.
    After a write to the base, using it raises.
    """
    count_writes()
    with _torch.as_local():
        alias = tag(copy.view(copy.shape), copy._layout)
    return _put_under(alias, _Guard(copy, base, name, write_back))


def _put_under(alias: Any, guard: _Guard) -> GuardedTensor:
    alias.__class__ = GuardedTensor
    alias._guard = guard
    return alias


def call_guarded(call: Callable[[], Any], arguments: Any, is_op: bool) -> Any:
    """Make a call. Check its guarded arguments before it, and pass on their writes after it."""
    guarded = [x for x in tensors_in(arguments) if isinstance(x, GuardedTensor)]
    for x in guarded if is_op else ():
        x._guard.check()
    result = call()
    for x in guarded:
        if is_op:
            x._guard.pass_on(x.requires_grad)
        guard_views(result, x)
    return result


def guard_views(result: Any, x: GuardedTensor) -> Any:
    """Put the views of `x` in a result under its guard."""
    with _torch.as_local():
        for out in tensors_in(result):
            if type(out) is ShardedTensor and _torch.shares_storage(out, x):
                _put_under(out, x._guard)
    return result
