"""Running a call that `Dims` describe: move the operands, run the local op, tag the results."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled

from shardplug import _streams, _torch
from shardplug._collectives.axes import Axes
from shardplug._collectives.group import Group
from shardplug._layout import overlay
from shardplug._layout.layout import Layout, dense_strides
from shardplug._layout.split import Split
from shardplug._plugins.spellings import op_name
from shardplug._tensor import moves, resharding
from shardplug._tensor.calls import Args, Kwargs, copied, map_tensors, tensors_in, written
from shardplug._tensor.partial import make_partial, may_overflow
from shardplug._tensor.runners import NEEDS_ONE_AXIS, Arguments, Runner
from shardplug._tensor.sharded import groups_of, layout_of, no_view, tag
from shardplug.errors import MeshError
from shardplug.rules import _sharing
from shardplug.rules._choice import Choice, Operand, choose, in_elements
from shardplug.rules._dims import Dims, Label, place_of
from shardplug.rules._idle import OnEmptyShard
from shardplug.rules._line import OnLine

Op = Callable[..., Any]
Describe = Callable[..., Dims | None]


class _Hidden:
    """What `layout_of` gives on a mesh, to a `describe` that may be right for only one axis."""

    def __getattr__(self, name: str) -> NoReturn:
        raise MeshError("this rule reads layouts, and was not given mesh=True")


def prepare(
    op: Op, describe: Describe, local: Op, mesh: bool, args: Args, kwargs: Kwargs
) -> Runner | None:
    """The Runner for a call of `op` as `describe` sees it. It runs `local` in place of `op`."""
    # Meta tensors keep values out of the decision, and tell apart two uses of one tensor.
    layouts: dict[Tensor, Layout | None] = {}
    axes = groups_of(args, kwargs)
    hidden = len(axes) > 1 and not mesh and _Hidden()

    def to_meta(x: Tensor) -> Tensor:
        layout = layout_of(x)
        shape, strides = (layout.shape, layout.strides) if layout else (x.shape, x.stride())
        meta = torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")
        layouts[meta], vars(meta)["_stands_for"] = layout, layout and (hidden or layout)
        return meta

    with _torch.as_local():
        if any(x.layout is not torch.strided or x.is_nested for x in tensors_in((args, kwargs))):
            return None
        args, kwargs = map_tensors(to_meta, copied((args, kwargs)))
        try:
            dims = describe(*args, **kwargs)
        except MeshError:
            if len(axes) == 1:
                raise
            return NEEDS_ONE_AXIS
    if dims is None:
        return None
    if not isinstance(dims, Dims):
        raise TypeError(f"the rule for {op_name(op)} must describe a call by Dims, not {dims!r}")
    if dims.aligned and len(axes) > 1:
        return NEEDS_ONE_AXIS
    dims = dims.in_blocks()
    changed, aligned = set(written(op, args, kwargs)), set(dims.aligned)
    operands = [
        Operand(meta, tuple(dims.inputs.get(meta, ())), layout, meta in changed, meta in aligned)
        for meta, layout in layouts.items()
    ]
    choices = choose(op_name(op), dims, operands, axes)
    line = next((choice for choice in choices.values() if choice[0] in dims.coupled), None)
    if line and len(axes) == 1:
        return None
    local = OnLine(op, dims, *line, operands) if line else local
    return _LabelledRunner(op_name(op), local, dims, operands, axes, choices)


class _LabelledRunner(Runner):
    """Each axis splits the work on its chosen label. The ranks of one with none all do the same."""

    def __init__(
        self,
        name: str,
        op: Op,
        dims: Dims,
        operands: list[Operand],
        axes: Axes,
        choices: dict[Group, Choice],
    ) -> None:
        self.name, self.dims, self.operands, self.choices = name, dims, operands, choices
        #: The Splits of each chosen label. It has several if several axes chose it.
        self.splits: dict[Label, list[Split]] = {}
        for label, split in choices.values():
            self.splits.setdefault(label, []).append(split)
        self._targets = list(map(self._target, operands))
        #: The axes over which the op's own work differs, and those over which it gives terms.
        self.working = tuple(axis for axis in choices if choices[axis][0] not in dims.coupled)
        self.summed = tuple(axis for axis in self.working if choices[axis][0] in dims.summed)
        #: For each operand, whether it is added after the pending sum, as a bias is.
        self.added = [bool(self.summed) and any(x.meta is y for y in dims.added) for x in operands]
        if self.summed:
            self._refuse_unlabelled()
        self.writes = any(x.written for x in operands)
        self.has_idle_rank = any(map(overlay.leaves_a_rank_empty, self.splits.values()))
        # Code that is not torch's may keep its arguments for backward, where tags would mislead it.
        self.untags = not _torch.is_torchs_own(op)
        self.moves = list(map(self._move_for, operands, self._targets, self.added))
        self.layouts: dict[tuple[int, torch.Size], Layout | None] = {}

        in_place = all(map(_is_in_place, operands, self._targets))
        just_runs = len(choices) == len(axes) and in_place and not self.has_idle_rank
        self._must_move = not just_runs or self.writes or self.untags or any(self.added)
        self._dispatches = isinstance(op, OnLine)
        self.replicated = tuple(
            at
            for at, (x, target) in enumerate(zip(operands, self._targets, strict=True))
            if not self.added[at] and any(_lacks(x.layout, target, axis) for axis in self.working)
        )
        if not self.writes:
            gathered = {*axes} - {*choices}
            whole = (x for x in operands if x.layout and gathered.intersection(x.layout.groups))
            self._gathered_bytes = sum(x.meta.nbytes for x in whole)
        self._op = op
        empty = [k for k in self.splits if k not in dims.coupled and not self._local_size(k)]
        if empty and not self.writes:
            self._op = OnEmptyShard(op, dims, empty, operands)

    def _target(self, x: Operand) -> Layout | None:
        """The layout that the op needs an operand in, or None if it needs all of it."""
        needed = filter(None, (x.under(*choice) for choice in self.choices.values()))
        return Layout.from_cuts(x.meta.shape, (layout.cuts[0] for layout in needed))

    def _local_size(self, label: Label) -> int:
        splits = self.splits[label]
        return sum(stop - start for start, stop in overlay.held(splits, splits[0].length))

    def _refuse_unlabelled(self) -> None:
        """Nothing says whether such a tensor belongs in every rank's term, or once in their sum."""
        for at, (x, added) in enumerate(zip(self.operands, self.added, strict=True)):
            if not (x.meta in self.dims.inputs or x.aligned or added):
                label = self.choices[self.summed[0]][0]
                raise ValueError(
                    f"the rule for {self.name} splits the sum over {label!r}, and says "
                    f"nothing of the call's tensor number {at + 1}, of shape {list(x.meta.shape)}. "
                    "If the op adds it after the sum, as a bias, name it in `added`, or every rank "
                    "would add it. Otherwise give it labels, even if they are all whole"
                )

    def _move_for(self, x: Operand, target: Layout | None, added: bool) -> Op | None:
        """The function that turns an operand into the local tensor which the op needs."""
        working = tuple(axis for axis in self.working if not (added and axis in self.summed))
        plan = () if x.aligned else resharding.steps(x.layout, target, working)
        if added and not x.aligned:
            terms = (axis for axis in self.summed if not (target and axis in target.groups))
            plan += tuple(partial(moves.to_partial, group=axis) for axis in terms)
        if not plan:
            return _untagged if self.untags and x.layout else None
        if (axis := self._gathered_for_a_weight(x, target)) and not self.untags:
            return partial(_sharing.moved_once, axis, (x.layout, target, working, added), plan)
        move = plan[0] if len(plan) == 1 else partial(resharding.run, plan)
        # A sum of gradients gives back its own tensor while autograd is off.
        return (lambda x: _untagged(move(x))) if self.untags and x.layout else move

    def _gathered_for_a_weight(self, x: Operand, target: Layout | None) -> Group | None:
        """The axis over which an operand is gathered because another's cut must not move."""
        if x.layout is None or x.written:
            return None
        fixed = (y.layout.roles for y in self.operands if y.layout and y is not x)
        axes = (axis for roles in fixed for axis, role in roles.items() if role == "compute")
        kept = target.groups if target else ()
        return next((axis for axis in axes if axis in x.layout.groups and axis not in kept), None)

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
        for x, target, own, copy in zip(
            self.operands, self._targets, originals, local, strict=True
        ):
            if x.written and not _is_in_place(x, target):
                own.copy_(resharding.run(resharding.steps(target, x.layout), copy))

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
        if not self.choices:
            return out
        if self.summed:
            shared = self.untags or any(map(_torch.shares_storage, local, itertools.repeat(out)))
            checked = may_overflow(out) and _streams.is_readable(out)
            overflowed = checked and not out.isfinite().all()
            wide = self._in_float32(call, index) if overflowed else None
            layout = self._layout_for(out, index) if len(self.summed) < len(self.choices) else None
            return make_partial(out.clone() if shared else out, self.summed, wide, view, layout)
        if (layout := self._layout_for(out, index)) is None:
            return out.detach() if self.dims.labels_of(index) is None and self.working else out
        if not (index or ties or self.writes or layout.order) and self.dims.view is None:
            self._result_layout = layout  # later calls need nothing else from this method
        out = moves.in_memory_order(out, layout)
        return tag(out.view(out.shape) if view and not out._is_view() else out, layout)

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
        shape, cuts = list(out.shape), list[tuple[int, Split]]()
        for label, splits in self.splits.items():
            if label in self.dims.summed or (place := place_of(label, labels)) is None:
                continue
            dim, size = place[0], self._local_size(label) * place[1]
            if out.shape[dim : dim + 1] != (size,):
                raise RuntimeError(
                    f"the rule for {self.name} is wrong: dim {dim} of its result should "
                    f"have the size {size} on this rank, but the shape is {list(out.shape)}"
                )
            shape[dim] = splits[0].length * place[1]
            cuts += [(dim, in_elements(split, place[1])) for split in splits]
        like, order = None if self.summed else self.dims.like, None
        if like is not None and like.ndim == len(shape) and not like.is_contiguous():
            strides = torch.empty_like(like).stride()
            order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        layout = Layout.from_cuts(shape, cuts, dense_strides(shape, order))
        return self.layouts.setdefault((index, out.shape), layout)


def _lacks(source: Layout | None, target: Layout | None, axis: Group) -> bool:
    return not any(layout and axis in layout.groups for layout in (source, target))


def _is_in_place(x: Operand, target: Layout | None) -> bool:
    """Whether an operand is already cut as the op needs it, or is plain and is needed whole."""
    return x.aligned or target is (x.layout and x.layout.bare)


def _untagged(x: Tensor) -> Tensor:
    return x.view(x.shape)
