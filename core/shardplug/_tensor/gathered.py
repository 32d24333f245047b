"""Runs a call on gathered copies of its operands, so that its writes and views reach them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _streams, _torch
from shardplug._collectives.group import Group
from shardplug._layout.layout import Layout
from shardplug._layout.split import Split
from shardplug._plugins.spellings import op_name
from shardplug._tensor import guards
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in, written
from shardplug._tensor.sharded import (
    ShardedTensor,
    from_layout,
    full_tensor,
    layout_of,
    to_local,
    unshard,
)
from shardplug.errors import UnsupportedOpError


def run_gathered(
    op: Any, run: Callable[..., Any], args: Args, kwargs: Kwargs, keep: Group | None = None
) -> Any:
    """`run(*args, **kwargs)` for a call of `op`, with each axis but `keep` gathered first.

    Gradients, writes to the operands and views of them are those of the dense call.
    """
    name = op_name(op)
    sharded = {id(x): x for x in tensors_in((args, kwargs)) if isinstance(x, ShardedTensor)}
    outputs = set(map(id, written(op, args, kwargs))) if keep else ()
    copies = {
        key: _Copy(x, keep, key in outputs)
        for key, x in sharded.items()
        if x._layout.groups != (keep,)
    }
    args, kwargs = map_tensors(
        lambda x: copies[id(x)].copy if id(x) in copies else x, (args, kwargs)
    )
    if (result := run(*args, **kwargs)) is NotImplemented:
        return result
    for copy in copies.values():
        copy.check(name)
    # Operands may share memory, and one that was only read must not undo a write to another.
    for copy in sorted(copies.values(), key=_Copy.was_written):
        copy.write_back()

    def returned(out: Tensor) -> Tensor:
        copy = next((copy for copy in copies.values() if copy.holds(out)), None)
        if copy is None:
            return out
        return copy.source if out is copy.copy else copy.guard(out, name)

    return map_tensors(returned, result)


class _Copy:
    """An operand, gathered over all axes but at most one."""

    def __init__(self, source: ShardedTensor, keep: Group | None, is_output: bool) -> None:
        # A rank whose part of an output is empty may skip the write, and must still pass it on.
        self.source, self.is_output = source, is_output
        tracked = torch.is_grad_enabled()
        # Outside inference mode, so that writes to it are counted.
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            self.copy = unshard(source, *(x for x in source._layout.groups if x is not keep))
        self.form, self.history = self._form(), self._history()

    def _form(self) -> Any:
        x = self.copy
        with _torch.as_local():
            return layout_of(x), x.shape, x.stride(), x.untyped_storage(), x.storage_offset()

    def _history(self) -> tuple[Any, Any]:
        with _torch.as_local():
            return _torch.version(self.copy), self.copy.grad_fn

    def holds(self, out: Tensor) -> bool:
        with _torch.as_local():
            return out.layout is torch.strided and _torch.shares_storage(out, self.copy)

    def check(self, name: str) -> None:
        if self._form() != self.form:
            raise UnsupportedOpError(
                f"{name} changes a tensor's shape or memory in place, which a sharded tensor "
                "cannot follow once it is gathered. Use an op that returns a new tensor"
            )

    def was_written(self) -> bool:
        return self.is_output or self._history()[0] != self.history[0]

    def write_back(self) -> None:
        layout = self.source._layout
        if self.was_written():
            # A write that autograd did not follow, as under no_grad, must not be followed here.
            tracked = self._history()[1] is not self.history[1]
            with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
                local = to_local(self.copy, layout)
                with _torch.as_local():
                    self.source.copy_(local)
        elif not self.copy.is_meta:
            # Some writes are not counted, such as batch norm's and those through `.data`.
            values = to_local(self.copy.detach(), layout)
            local = to_local(self.source.data, layout)
            if _may_differ(local, values):
                local.copy_(values)

    def guard(self, view: Tensor, name: str) -> Tensor:
        """Let a view of the copy stand for one of the operand."""
        source, copy = self.source, self.copy
        if isinstance(copy, ShardedTensor):
            if not isinstance(view, ShardedTensor):
                raise UnsupportedOpError(
                    f"{name} gives a view, and has no implementation for a mesh. Gather the other "
                    "axes first, with unshard(x, group)"
                )
            # The write goes through dispatch, as the operand may be guarded too.
            guarded: Any = guards.guarded_copy(copy, source, name, source.copy_)
            return guards.guard_views(view, guarded)
        group = source._layout.groups[0]
        layout = Layout.owned((), 0, group)
        if view.ndim:
            layout = Layout(view.shape, 0, Split.even(len(view), group))
        place = view.shape, view.stride(), view.storage_offset()
        same_kind = view.dtype == copy.dtype and not (view.is_conj() or view.is_neg())
        write = functools.partial(_write_through, source, place) if same_kind else None
        return guards.guarded_copy(from_layout(to_local(view, layout), layout), source, name, write)


def _may_differ(local: Tensor, values: Tensor) -> bool:
    """Whether to write `values`. An accelerator cannot be asked, so there all that can be are."""
    if _streams.is_readable(local):
        return not bool(((values == local) | (values != values)).all())
    expanded = any(n > 1 and not step for n, step in zip(local.shape, local.stride(), strict=True))
    return not expanded and (torch.is_inference_mode_enabled() or not local.is_inference())


def _write_through(base: Tensor, place: Any, copy: Tensor) -> None:
    whole = full_tensor(base)
    whole.as_strided(*place).copy_(full_tensor(copy))
    base.copy_(whole)
