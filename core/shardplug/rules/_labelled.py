"""Running a call that `Dims` describe: move the operands, run the local op, tag the results."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from shardplug import _torch
from shardplug._layout.layout import Layout, dense_strides
from shardplug._plugins.spellings import op_name
from shardplug._tensor import moves
from shardplug._tensor.calls import Args, Kwargs, copied, map_tensors, tensors_in, written
from shardplug._tensor.gradient_sums import shared_sum_gradient
from shardplug._tensor.partial import make_partial, may_overflow
from shardplug._tensor.runners import Arguments, Runner
from shardplug._tensor.sharded import full_tensor, layout_of, no_view, tag
from shardplug.rules._choice import Operand, choose, in_elements
from shardplug.rules._dims import Dims, place_of
from shardplug.rules._idle import OnEmptyShard

Op = Callable[..., Any]
Describe = Callable[..., Dims | None]


def prepare(op: Op, describe: Describe, local: Op, args: Args, kwargs: Kwargs) -> Runner | None:
    """The Runner for a call of `op` as `describe` sees it. It runs `local` in place of `op`."""
    # Meta tensors keep values out of the decision, and tell apart two uses of one tensor.
    layouts: dict[Tensor, Layout | None] = {}

    def to_meta(x: Tensor) -> Tensor:
        layout = layout_of(x)
        shape, strides = (layout.shape, layout.strides) if layout else (x.shape, x.stride())
        meta = torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")
        layouts[meta] = vars(meta)["_stands_for"] = layout
        return meta

    with _torch.as_local():
        if any(x.layout is not torch.strided or x.is_nested for x in tensors_in((args, kwargs))):
            return None
        args, kwargs = map_tensors(to_meta, copied((args, kwargs)))
        if (dims := describe(*args, **kwargs)) is None:
            return None
    if not isinstance(dims, Dims):
        raise TypeError(f"the rule for {op_name(op)} must describe a call by Dims, not {dims!r}")
    dims = dims.in_blocks()
    changed, aligned = set(written(op, args, kwargs)), set(dims.aligned)
    operands = [
        Operand(meta, tuple(dims.inputs.get(meta, ())), layout, meta in changed, meta in aligned)
        for meta, layout in layouts.items()
    ]
    return _LabelledRunner(op_name(op), local, dims, operands)


class _LabelledRunner(Runner):
    """Splits the work on the cheapest label, or does all of it on every rank if none is free."""

    def __init__(self, name: str, op: Op, dims: Dims, operands: list[Operand]) -> None:
        self.name, self.dims, self.operands = name, dims, operands
        self.group = next(x.layout.group for x in operands if x.layout)
        choice = choose(name, dims, operands, self.group)
        self.label = choice[0] if choice else None
        self.split = choice[1] if choice else None
        #: For each operand, the layout that the op needs, or None if it needs all of it.
        self.targets = [choice and x.under(*choice) for x in operands]
        self.summed = choice is not None and self.label in dims.summed
        #: For each operand, whether it is added after the pending sum, as a bias is.
        self.added = [self.summed and any(x.meta is y for y in dims.added) for x in operands]
        if self.summed:
            self._refuse_unlabelled()
        self.writes = any(x.written for x in operands)
        self.has_idle_rank = self.split is not None and 0 in self.split.sizes
        # Code that is not torch's may keep its arguments for backward, where tags would mislead it.
        self.untags = not _torch.is_torchs_own(op)
        self.moves = list(map(self._move_for, operands, self.targets, self.added))
        self.layouts: dict[tuple[int, torch.Size], Layout] = {}

        in_place = all(map(_is_in_place, operands, self.targets))
        self.is_local = bool(choice) and in_place and not (self.has_idle_rank or self.writes)
        self._must_move = not self.is_local or self.untags or any(self.added)
        if choice:
            plain = (at for at, x in enumerate(operands) if not (x.layout or self.targets[at]))
            self.replicated = tuple(at for at in plain if not self.added[at])
        elif not self.writes:
            self._gathered_bytes = sum(x.meta.nbytes for x in operands if x.layout)
        self._op = op
        if self.split and not self.split.local_size and not self.writes:
            self._op = OnEmptyShard(op, dims, self.label, operands)

    def _refuse_unlabelled(self) -> None:
        """Nothing says whether such a tensor belongs in every rank's term, or once in their sum."""
        for at, (x, added) in enumerate(zip(self.operands, self.added, strict=True)):
            if not (x.meta in self.dims.inputs or x.aligned or added):
                raise ValueError(
                    f"the rule for {self.name} splits the sum over {self.label!r}, and says "
                    f"nothing of the call's tensor number {at + 1}, of shape {list(x.meta.shape)}. "
                    "If the op adds it after the sum, as a bias, name it in `added`, or every rank "
                    "would add it. Otherwise give it labels, even if they are all whole"
                )

    def _move_for(self, x: Operand, target: Layout | None, added: bool) -> Op | None:
        """The function that turns an operand into the local tensor which the op needs."""
        layout, group = x.layout, self.group
        if x.aligned or (layout and layout.bare is target):
            return _untagged if self.untags else None
        if target and layout:
            return partial(moves.redistribute, source=layout, target=target)
        if target:
            return partial(moves.take_local, layout=target)
        if self.split is None:
            return full_tensor
        enter_local_work = moves.to_partial if added else shared_sum_gradient
        return lambda x: enter_local_work(full_tensor(x) if layout else x, group)

    def _move(self, args: Args, kwargs: Kwargs) -> Arguments:
        remaining = iter(self.moves)

        def move(x: Tensor) -> Tensor:
            step = next(remaining)
            return step(x) if step else x

        args = tuple([move(x) if isinstance(x, Tensor) else map_tensors(move, x) for x in args])
        return args, kwargs and map_tensors(move, kwargs)

    def _wrap(self, result: Any, given: Arguments, moved: Arguments) -> Any:
        originals = list(tensors_in(given))
        local = originals if moved is given else list(tensors_in(moved))
        if self.writes:
            self._write_back(originals, local)
        if type(result) is Tensor:
            return self._wrap_one(result, 0, originals, local, moved)
        count = itertools.count()
        return map_tensors(
            lambda out: self._wrap_one(out, next(count), originals, local, moved), result
        )

    def _write_back(self, originals: list[Tensor], local: list[Tensor]) -> None:
        """The op wrote to a copy of each operand that had to move, so update the original."""
        for x, target, own, copy in zip(self.operands, self.targets, originals, local, strict=True):
            if x.written and x.layout and x.layout.bare is not target:
                back = moves.redistribute(copy, target, x.layout) if target else None
                own.copy_(moves.take_local(copy, x.layout) if back is None else back)

    def _wrap_one(
        self, out: Tensor, index: int, originals: list[Tensor], local: list[Tensor], call: Arguments
    ) -> Tensor:
        """Result number `index` as the caller gets it: sharded, partial, plain or an operand."""
        view = out._is_view() if self.dims.view is None else self.dims.view
        if not view and out._is_view():
            out = no_view(out)
        # On an empty shard a kernel may skip an input, whose gradient the other ranks then await.
        ties = self.has_idle_rank and len(local) > 1 and not self.writes
        if ties and is_grad_enabled():
            out = moves.depend_on(out, local)
        if (self.writes or type(out) is not Tensor) and not self.summed:
            for x, own, value in zip(self.operands, originals, local, strict=True):
                if out is value and (x.written or value is own):
                    return own
        if self.split is None:
            return out
        if self.summed:
            shared = self.untags or any(map(_torch.shares_storage, local, itertools.repeat(out)))
            overflowed = may_overflow(out) and not out.isfinite().all()
            wide = self._in_float32(call, index) if overflowed else None
            return make_partial(out.clone() if shared else out, self.group, wide, view)
        if (layout := self._layout_for(out, index)) is None:
            return out.detach()
        if not (index or ties or self.writes or layout.order) and self.dims.view is None:
            self._result_layout = layout  # later calls need nothing else from this method
        out = moves.in_memory_order(out, layout)
        return tag(out.view(out.shape) if view and not out._is_view() else out, layout)

    def run_local(self, args: Args, kwargs: Kwargs) -> Any:
        added = iter(self.added)
        args, kwargs = map_tensors(
            lambda x: moves.to_partial(x, self.group) if next(added) else x, (args, kwargs)
        )
        result = super().run_local(args, kwargs)
        return map_tensors(lambda x: moves.all_reduce(x, self.group) if self.summed else x, result)

    def _finish_local(self, out: Tensor, index: int) -> Tensor:
        if self.summed:
            return out
        layout = self._layout_for(out, index)
        return moves.in_memory_order(out, layout) if layout else out.detach()

    def _in_float32(self, call: Arguments, index: int) -> Tensor | None:
        """This rank's term in float32, as a dense kernel accumulates it. None if the op refuses."""

        def widened(x: Tensor) -> Tensor:
            return x.float() if x.dtype is torch.float16 else x

        with torch.no_grad(), torch.autocast("cpu", enabled=False), _torch.without_dispatch_modes():
            args, kwargs = map_tensors(widened, call)
            try:
                return list(tensors_in(self._op(*args, **kwargs)))[index].contiguous()
            except RuntimeError:
                return None

    def _layout_for(self, out: Tensor, index: int) -> Layout | None:
        """The layout of result number `index`, or None if that is the same on every rank."""
        if (known := self.layouts.get((index, out.shape))) is not None:
            return known
        if (labels := self.dims.labels_of(index)) is None:
            return None
        place, shape = place_of(self.label, labels), list(out.shape)
        assert self.split and place
        dim, split = place[0], in_elements(self.split, place[1])
        if shape[dim : dim + 1] != [split.local_size]:
            raise RuntimeError(
                f"the rule for {self.name} is wrong: dim {dim} of its result should "
                f"have the size {split.local_size} on this rank, but the shape is {shape}"
            )
        shape[dim] = split.length
        like, order = self.dims.like, None
        if like is not None and like.ndim == len(shape) and not like.is_contiguous():
            strides = torch.empty_like(like).stride()
            order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        layout = Layout(shape, dim, split, dense_strides(shape, order))
        return self.layouts.setdefault((index, out.shape), layout)


def _is_in_place(x: Operand, target: Layout | None) -> bool:
    """Whether an operand is already cut as the op needs it, or is plain and is needed whole."""
    return x.aligned or target is (x.layout and x.layout.bare)


def _untagged(x: Tensor) -> Tensor:
    return x.view(x.shape)
