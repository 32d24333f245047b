"""Running a described call: move the operands, run the local op, tag the results."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from shardplug import _torch, settings
from shardplug._layout.layout import Layout, dense_strides
from shardplug._tensor import entries, moves
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in
from shardplug._tensor.partial import may_overflow, pending
from shardplug._tensor.sharded import full_tensor, no_view, tag
from shardplug._torch import shares_storage
from shardplug.rules._choice import Operand, choose
from shardplug.rules._dims import Dims


def is_foreign(op: Callable[..., Any]) -> bool:
    """Other people's code may keep its arguments for backward, where the tags would mislead it."""
    return not _torch.is_torchs_own(op)


class Plan:
    """What to do for one op on operands of given layouts. It holds no argument."""

    def __init__(
        self, name: str, op: Callable[..., Any], dims: Dims, operands: list[Operand]
    ) -> None:
        self.name, self.op, self.dims, self.operands = name, op, dims, operands
        self.foreign = is_foreign(op)
        self.group = next(x.layout.group for x in operands if x.layout)
        choice = choose(name, dims, operands, self.group)
        self.label = choice[0] if choice else None
        self.split = choice[1] if choice else None
        self.summed = choice is not None and self.label in dims.summed
        self.targets = [choice and x.under(*choice) for x in operands]
        self.moves = [self._move(*pair) for pair in zip(operands, self.targets, strict=True)]
        self.writes = any(x.written for x in operands)
        # On an empty shard a kernel may skip an input, whose gradient the other ranks then await.
        self.ties = len(operands) > 1 and self.split is not None and 0 in self.split.sizes
        self.layouts: dict[tuple[int, torch.Size], Layout] = {}

    def _move(self, x: Operand, target: Layout | None) -> moves.Move | None:
        layout, group = x.layout, self.group
        if x.aligned or (target and layout and layout.bare is target):
            return _plain_alias if self.foreign else None
        if target and layout:
            return partial(moves.exchange, source=layout, target=target)
        if target:
            return partial(moves.cut, layout=target)
        if self.split is None:
            return full_tensor
        hand_over = moves.as_term if self.is_added(x) else entries.enter
        return lambda x: hand_over(full_tensor(x) if layout else x, group)

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        given: list[Tensor] = []
        local: list[Tensor] = []

        def move(x: Tensor) -> Tensor:
            step = self.moves[len(given)]
            given.append(x)
            local.append(step(x) if step else x)
            return local[-1]

        args = _each(move, args)
        if kwargs:
            kwargs = dict(zip(kwargs, _each(move, kwargs.values()), strict=True))
        if self.split and not self.split.local_size:
            result = self._on_nothing(args, kwargs)
        else:
            result = self.op(*args, **kwargs)
        if self.writes:
            self._write_back(given, local)
        return self.finish_all(result, given, local, (args, kwargs))

    def finish_all(
        self, result: Any, given: Sequence[Tensor], local: Sequence[Tensor], call: Any
    ) -> Any:
        """`finish` each tensor in the op's result."""
        count = itertools.count()
        return map_tensors(lambda out: self.finish(out, next(count), given, local, call), result)

    @property
    def is_local(self) -> bool:
        """Whether each rank just runs the op: none is idle, and no operand is cut or sent."""
        if not self.split or 0 in self.split.sizes or self.writes:
            return False
        return all(
            x.aligned or target is (x.layout and x.layout.bare)
            for x, target in zip(self.operands, self.targets, strict=True)
        )

    def is_added(self, x: Operand) -> bool:
        """Whether it is added after a pending sum, and so must be counted once."""
        return self.summed and any(x.meta is other for other in self.dims.added)

    def is_too_big(self) -> bool:
        """Whether it would gather more than the user allows."""
        if self.split or self.writes:
            return False
        return sum(x.meta.nbytes for x in self.operands if x.layout) > settings.gather_limit()

    def _on_nothing(self, args: Args, kwargs: Kwargs) -> Any:
        """Run on a rank with no share. The real kernel runs, to save what the others save."""
        if not self.dims.pad or self.writes:
            try:
                return self.op(*args, **kwargs)
            except (RuntimeError, IndexError, ValueError, ZeroDivisionError, Warning):
                if self.writes:
                    raise
        targets, count = iter(self.targets), itertools.count()

        def padded(x: Tensor) -> Tensor:
            target = next(targets)
            if target is None or target.dim is None:
                return x
            shape = [1 if dim == target.dim else size for dim, size in enumerate(x.shape)]
            return torch.cat([x, x.new_zeros(shape)], target.dim)

        def emptied(out: Tensor) -> Tensor:
            labels = self.dims.labels_of(next(count))
            if labels is None or self.summed:
                return out
            empty = out.narrow(list(labels).index(self.label), 0, 0)
            return empty if out._is_view() else empty.clone()

        args, kwargs = map_tensors(padded, (args, kwargs))
        return map_tensors(emptied, self.op(*args, **kwargs))

    def _write_back(self, given: list[Tensor], local: list[Tensor]) -> None:
        for x, target, own, value in zip(self.operands, self.targets, given, local, strict=True):
            if x.written and x.layout and x.layout.bare is not target:
                back = moves.exchange(value, target, x.layout) if target else None
                own.copy_(moves.cut(value, x.layout) if back is None else back)

    def finish(
        self, out: Tensor, index: int, given: Sequence[Tensor], local: Sequence[Tensor], call: Any
    ) -> Tensor:
        """Output `index` of the op on `local` operands, for the caller who passed `given`.

        `call` has the arguments that the op was run on.
        """
        view = out._is_view() if self.dims.view is None else self.dims.view
        if not view and out._is_view():
            out = no_view(out)
        if self.ties and not self.writes and is_grad_enabled():
            out = moves.tie(out, list(local))
        if self.writes or type(out) is not Tensor:
            for x, own, value in zip(self.operands, given, local, strict=True):
                if out is value and (x.written or value is own) and not self.summed:
                    return own
        if self.split is None:
            return out
        if self.summed:
            shared = self.foreign or any(map(shares_storage, local, itertools.repeat(out)))
            overflowed = may_overflow(out) and not out.isfinite().all()
            wide = self._in_float32(call, index) if overflowed else None
            return pending(out.clone() if shared else out, self.group, wide, view)
        layout = self.layouts.get((index, out.shape))
        if layout is None:
            labels = self.dims.labels_of(index)
            if labels is None:
                return out.detach()
            layout = self.layouts[index, out.shape] = self._layout(out, list(labels))
        out = moves.arranged(out, layout) if layout.order else out.contiguous()
        return tag(out.view(out.shape) if view and not out._is_view() else out, layout)

    def _in_float32(self, call: Any, index: int) -> Tensor | None:
        """This rank's term again, as a dense kernel accumulates it, if the op takes float32."""

        def widened(x: Tensor) -> Tensor:
            return x.float() if x.dtype is torch.float16 else x

        with torch.no_grad(), torch.autocast("cpu", enabled=False), _torch.unwatched():
            args, kwargs = map_tensors(widened, call)
            try:
                return list(tensors_in(self.op(*args, **kwargs)))[index].contiguous()
            except RuntimeError:
                return None

    def _layout(self, out: Tensor, labels: list[Any]) -> Layout:
        assert self.split
        dim, shape = labels.index(self.label), list(out.shape)
        if shape[dim : dim + 1] != [self.split.local_size]:
            raise RuntimeError(
                f"the rule for {self.name} is wrong: dim {dim} of its result should "
                f"have the size {self.split.local_size} on this rank, but the shape is {shape}"
            )
        shape[dim] = self.split.length
        like, order = self.dims.like, None
        if like is not None and like.ndim == len(shape) and not like.is_contiguous():
            strides = torch.empty_like(like).stride()
            order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        return Layout(shape, dim, self.split, dense_strides(shape, order))


def _each(func: moves.Move, values: Any) -> Args:
    """`map_tensors` over a call's top level, without its cost for the usual arguments."""
    return tuple(
        [
            func(value)
            if isinstance(value, Tensor)
            else map_tensors(func, value)
            if isinstance(value, (list, tuple, dict))
            else value
            for value in values
        ]
    )


def _plain_alias(x: Tensor) -> Tensor:
    return x.view(x.shape)
