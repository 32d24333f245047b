"""Follows labels, which stand for the output features of weights, through a model's ops.

A weight that reads unlabelled features starts a block, and gives its outputs new labels. One that
sums over labelled features takes those labels, and ends the block. The ops between the two only
have to keep each unit, such as an attention head, on its rank. No op is known here by its name:
its implementation in the op table says which of its dims go together.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardplug.rules import Label, map_tensors, tensors_in
from shardplug_planner import calls
from shardplug_planner.calls import Described
from shardplug_planner.origins import Cut, Origin
from shardplug_planner.units import WHOLE, Units, compact

# A weight whose result is this many times smaller than its input may be in the middle of a block.
_NARROW = 4


class Value(NamedTuple):
    """What is known of a tensor: its features' labels, or the parameter that it came from."""

    labels: Tensor | None = None
    origin: Origin | None = None


@dataclass
class Use:
    """How a weight is split."""

    cut: Cut
    labels: Tensor
    gives: bool
    """Whether it starts a block, by giving labels. Otherwise it takes them, and ends one."""
    time: int
    """Its place in the order in which the weights were first used."""
    is_narrow: bool = False
    """Whether it takes labels to make a much smaller result, so that its block may well go on."""


class Crossing(NamedTuple):
    """A meeting of labelled features with a whole activation, such as the residual stream."""

    label: int
    elements: int
    in_place: bool
    """Whether the whole one is written. It then stays whole, and the others are gathered."""


@dataclass
class Flow:
    """What one trace has found so far. Weights go by their paths."""

    shapes: dict[str, torch.Size]
    banned: Collection[str] = ()
    """Weights that must not give labels."""
    heads: Collection[str] = ()
    """Weights that must not take any."""
    units: Units = field(default_factory=Units)
    uses: dict[str, Use] = field(default_factory=dict)
    followers: dict[str, list[tuple[Cut, Tensor]]] = field(default_factory=dict)
    """Biases and the like: each dim that met labels, with a row of those for each place in it."""
    alone: dict[str, Cut] = field(default_factory=dict)
    """For each weight, the cut to use if it is in no block."""
    read: Counter[str] = field(default_factory=Counter)
    """The elements that each weight was multiplied with."""
    made: Counter[str] = field(default_factory=Counter)
    """The elements in each weight's results."""
    input_of: dict[str, int] = field(default_factory=dict)
    """A number for the tensor that each weight was multiplied with."""
    kernels: set[str] = field(default_factory=set)
    """Weights whose last dim their op keeps whole, as a convolution's."""
    grouped: set[str] = field(default_factory=set)
    """Weights that are cut by groups, each of which reads its own part of the input."""
    crossings: list[Crossing] = field(default_factory=list)
    tables: set[str] = field(default_factory=set)
    """Weights in which rows were looked up."""
    seen: set[str] = field(default_factory=set)
    """Weights that any op read."""
    values: Any = field(default_factory=WeakIdKeyDictionary)
    """The `Value` of each live tensor."""
    _numbers: Any = field(default_factory=WeakIdKeyDictionary)
    _clock: Any = field(default_factory=itertools.count)

    def add_parameter(self, path: str, stand_in: Tensor) -> None:
        self.values[stand_in] = Value(None, Origin(path, stand_in.shape, calls.on_meta(stand_in)))

    def of(self, x: Any) -> Value:
        return self.values.get(x, Value()) if isinstance(x, Tensor) else Value()

    def ends_in_a_gather(self, path: str) -> bool:
        """Whether a weight ends its block with a result that is split by groups, not a sum."""
        return path in self.grouped and path in self.uses and not self.uses[path].gives

    def crossings_of(self, labels: Tensor) -> list[Crossing]:
        """The meetings of any of these labels with a whole activation."""
        met = self.units.find(torch.tensor([x.label for x in self.crossings], dtype=torch.long))
        is_own = torch.isin(met, self.units.find(labels)) & (met != WHOLE)
        return list(itertools.compress(self.crossings, is_own.tolist()))

    def follow(self, func: Any, dims: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Note what an op that has run made of its inputs. `dims` is its implementation's."""
        inputs, outputs = list(tensors_in((args, kwargs))), list(tensors_in(result))
        given = [self.of(x) for x in inputs]
        values: Sequence[Value] | None = []
        try:
            if func is Tensor.__setitem__:
                self._write(*args)
            # One number costs the ranks little to combine, whatever it was made from.
            elif any(x.ndim for x in outputs) and any(x is not None for v in given for x in v):
                self.seen.update(value.origin.path for value in given if value.origin)
                values = self._values(func, dims, args, kwargs, inputs, outputs)
        except (RuntimeError, IndexError, ValueError, TypeError):
            values = None
        if values is None:
            for value in given:
                self.units.drop(value.labels)
        for x, value in zip(outputs, [*(values or ()), *[Value()] * len(outputs)], strict=False):
            # A write to a slice labels that part of its base: some models join tensors so.
            if value.labels is not None and x is inputs[0] and x._base is not None:
                self._write_to_base(x, value.labels)
            self.values[x] = value

    def _values(
        self, func: Any, dims: Any, args: Any, kwargs: Any, inputs: list[Tensor], outs: list[Tensor]
    ) -> Sequence[Value] | None:
        """The outputs' values, or None for an op that is not understood."""
        if dims == "moves":
            return self._move(func, args, kwargs, outs)
        if callable(dims):
            call = calls.describe(dims, args, kwargs, len(outs))
            return call and self._described(call, inputs, outs)
        first, same_shape = inputs[0], outs[0].shape == inputs[0].shape
        is_alias = len(args) == 1 and not kwargs and outs[0].is_set_to(first)  # as `detach` gives
        if dims == "alike" or is_alias:
            return [self.of(first)] if same_shape else []
        return None

    def _described(self, call: Described, inputs: list[Tensor], outs: list[Tensor]) -> list[Value]:
        """Join the labels that line up. A parameter among the operands is split as they are."""
        axes, given = call.axes, [self.of(x) for x in inputs]
        at = self._weight_among(call, inputs)
        factors = [i for i in range(len(inputs)) if not call.added[i]]
        summed = [i for i, axis in enumerate(axes) if axis in call.summed]
        labels = None
        for i in factors:
            own = self._lined_up(given[i].labels, call, i)
            if at is None and len(factors) > 1:
                own = self.units.along(own, summed)
            labels = self.units.meet(labels, own)
        if at is not None:
            if table := self._table(call, given[at].origin, at, outs[0]):
                return [table]
            labels = self._times_weight(call, labels, inputs, at, outs[0])
        elif combined := [i for i, axis in enumerate(axes) if axis in call.summed | call.coupled]:
            statistic = self.units.normalise(labels, combined)
            kept = all(axes[i] in call.outputs[0] for i in combined)
            labels = self.units.live(labels) if kept else statistic
        for i in (i for i in range(len(inputs)) if call.added[i]):
            labels = self.units.meet(labels, self._lined_up(given[i].labels, call, i))
        if labels is None:
            return self._derived(call, inputs, outs[0])
        split = {axis for axis, size in zip(axes, labels.shape, strict=False) if size > 1}
        for x, value, places in zip(inputs, given, call.inputs, strict=True):
            self._note_follower(value.origin, places, labels, axes)
            is_whole = not value.origin and self.units.live(value.labels) is None
            if (
                at is None
                and is_whole
                and any(x.shape[places[k][0]] > 1 for k in split & {*places})
            ):
                self.crossings.append(Crossing(int(labels.max()), x.numel(), x is outs[0]))
        if at is not None and self.ends_in_a_gather(given[at].origin.path):  # type: ignore[union-attr]
            return []
        pairs = zip(call.outputs, outs, strict=True)
        return [Value(calls.laid_out(labels, places, axes, x.ndim)) for places, x in pairs]

    def _note_follower(
        self, origin: Origin | None, places: calls.Places, labels: Tensor, axes: list[Label]
    ) -> None:
        """Note the first dim of a parameter, such as a bias, that lines up with varying labels."""
        for at, axis in enumerate(axes):
            lines_up = labels.shape[at] > 1 and axis in places
            if origin and lines_up and (cut := origin.cut(*places[axis])):
                rows = labels.movedim(at, 0).reshape(cut.size, -1)
                self.followers.setdefault(origin.path, []).append((cut, rows))
                return

    def _lined_up(self, labels: Tensor | None, call: Described, at: int) -> Tensor | None:
        """An operand's labels, once the features that the op needs together are joined."""
        if (labels := self.units.live(labels)) is None:
            return None
        return self.units.along(calls.lined_up(labels, call.inputs[at], call.axes), [-1])

    def _weight_among(self, call: Described, inputs: list[Tensor]) -> int | None:
        """The operand that is a weight: a parameter that the op sums over, or reads in blocks."""
        factors = [i for i in range(len(inputs)) if not call.added[i]]
        for i in reversed(factors) if len(factors) > 1 else ():
            origin, places, x = self.of(inputs[i]).origin, call.inputs[i], inputs[i]
            if origin and origin.pure and places:
                labelled = {dim for dim, _ in places.values()}
                whole = any(size > 1 for dim, size in enumerate(x.shape) if dim not in labelled)
                if whole or call.summed & places.keys():
                    return i
        return None

    def _table(self, call: Described, table: Any, at: int, out: Tensor) -> Value | None:
        """Treat looked-up rows like a bias, so that T5's position bias splits with its heads."""
        own = call.inputs[at]
        rows = [k for k in own if k in call.summed and sum(k in each for each in call.inputs) == 1]
        if not rows or (cut := table.cut(*own[rows[0]])) is None:
            return None
        self.tables.add(table.path)
        self.alone[table.path] = cut
        self.made[table.path] += out.numel()
        return Value(None, _carried(table, own, call.outputs[0], out, pure=False))

    def _times_weight(
        self, call: Described, labels: Tensor | None, inputs: list[Tensor], at: int, out: Tensor
    ) -> Tensor | None:
        """The labels of a product with a weight, which takes labels, follows them or gives some."""
        weight: Any = self.of(inputs[at]).origin
        path, axes, use = weight.path, call.axes, self.uses.get(weight.path)
        others = [i for i in range(len(inputs)) if i != at and not call.added[i]]
        widths = {k: width for i in others for k, (_, width) in call.inputs[i].items()}
        cuts = {k: cut for k, place in call.inputs[at].items() if (cut := weight.cut(*place))}
        inner = [k for k in cuts if k in call.summed]
        outer = [k for k in cuts if k not in call.summed and k not in widths]
        groups = [k for k in cuts if k not in call.summed and k in widths]
        read = sum(inputs[i].numel() for i in others)
        if lone := inner or groups:
            self.alone.setdefault(path, cuts[lone[0]])
        self.read[path] += read
        self.input_of[path] = self._numbers.setdefault(inputs[others[0]], next(self._clock))
        self.made[path] += out.numel()
        if all(dim < inputs[at].ndim - 1 for dim, _ in call.inputs[at].values()):
            self.kernels.add(path)
        if groups and not inner:
            self.grouped.add(path)

        if labels is not None:
            varying = [axis for axis, size in zip(axes, labels.shape, strict=False) if size > 1]
            if any(axis in groups for axis in varying):
                # A convolution that narrows each group is the last of an MLP, as in SqueezeBERT.
                axis = varying[0]
                narrows = varying == groups and call.outputs[0][axis][1] < widths[axis]
                if narrows and path in self.kernels and use is None:
                    self.uses[path] = Use(cuts[axis], labels.flatten(), False, next(self._clock))
                return self.units.along(labels, map(axes.index, set(varying) & call.summed))
            if varying and set(varying) <= set(inner) and path not in self.heads:
                first, *rest = sorted(varying, key=inner.index)
                fits = use is None or (use.cut == cuts[first] and not use.gives)
                if fits and not self.units.is_latent(labels):
                    mixed = self.units.along(labels, map(axes.index, rest))
                    if mixed is not None and mixed.numel() == cuts[first].size:
                        narrow, time = _NARROW * out.numel() < read, next(self._clock)
                        taken = Use(cuts[first], mixed.flatten(), False, time, narrow)
                        self.units.join(self.uses.setdefault(path, taken).labels, taken.labels)
                        return None
            self.units.drop(labels)
        # Groups of one channel, as in a depthwise convolution, are too little work to start with.
        starts: list[Label] = outer or [k for k in groups if widths[k] > 1]
        if not starts or path in self.banned:
            return None
        cut = cuts[starts[0]]
        if use is None:
            use = self.uses[path] = Use(cut, self.units.new(cut.size), True, next(self._clock))
        if not use.gives or use.cut != cut:
            return None
        return use.labels.view([*(-1 if axis == starts[0] else 1 for axis in axes), 1])

    def _derived(self, call: Described, inputs: list[Tensor], out: Tensor) -> list[Value]:
        """With no labels: what is made from one parameter, element by element, keeps its dims."""
        found = [(i, origin) for i, x in enumerate(inputs) if (origin := self.of(x).origin)]
        if len(found) != 1 or call.summed or call.coupled:
            return []
        ((at, origin),) = found
        alone = all(x.numel() == 1 for i, x in enumerate(inputs) if i != at)
        pure = origin.pure and alone
        return [Value(None, _carried(origin, call.inputs[at], call.outputs[0], out, pure))]

    def _move(self, func: Any, args: Any, kwargs: Any, outs: list[Tensor]) -> list[Value] | None:
        """An op that only rearranges elements does the same to their labels."""
        rest = args[1:]
        for index in tensors_in((rest, kwargs)) if func is not Tensor.expand_as else ():
            if not index.is_floating_point():
                self.units.drop(self.of(index).labels)
        if origin := self.of(args[0]).origin:
            return [Value(None, x) for x in _moved_origins(origin, func, rest, kwargs, outs)]
        if all(self.of(x).labels is None for x in tensors_in(args[:1])):
            return []
        spread = map_tensors(self._spread, args[0])
        try:
            moved = func(spread, *rest, **kwargs)
        except RuntimeError:  # `view` needs other strides
            moved = spread.reshape(outs[0].shape)
        pairs = list(zip(tensors_in(moved), outs, strict=True))
        if any(x.dtype is not torch.long or x.shape != out.shape for x, out in pairs):
            return None
        if isinstance(args[0], list | tuple):
            self._note_joined(args[0], outs[0])
        return [Value(compact(x) if x.numel() else None) for x, _ in pairs]

    def _note_joined(self, parts: Sequence[Tensor], out: Tensor) -> None:
        """A parameter that is concatenated to labelled features follows them, as sinks do heads."""
        found = [self.of(x) for x in parts]
        labels = next(value.labels for value in found if value.labels is not None)
        for x, value in zip(parts, found, strict=True):
            if value.origin and x.ndim == out.ndim == labels.ndim:
                kept: list[Any] = [d for d in range(x.ndim) if x.shape[d] == out.shape[d]]
                self._note_follower(
                    value.origin, {d: (d, 1) for d in kept}, labels, [*range(x.ndim)]
                )

    def _spread(self, x: Tensor) -> Tensor:
        """The labels of `x`, expanded to one for each element."""
        labels = self.of(x).labels
        return (torch.zeros((), dtype=torch.long) if labels is None else labels).expand(x.shape)

    def _write(self, target: Tensor, index: Any, value: Any) -> None:
        if self.of(value).labels is not None:
            whole = self._spread(target).contiguous().clone()
            whole[index] = self._spread(value)
            self.values[target] = Value(compact(whole))

    def _write_to_base(self, view: Tensor, labels: Tensor) -> None:
        base: Any = view._base
        if base.is_contiguous() and view.numel() < base.numel():
            whole = self._spread(base).contiguous().clone()
            offset = view.storage_offset() - base.storage_offset()
            whole.as_strided(view.shape, view.stride(), offset).copy_(labels)
            self.values[base] = Value(compact(whole))


def _carried(
    origin: Origin, own: calls.Places, made: calls.Places, out: Tensor, pure: bool
) -> Origin:
    """The origin of a result that has some of the dims of an operand."""
    strides = [0] * out.ndim
    for label, (dim, width) in made.items():
        if label in own and own[label][1] == width:
            strides[dim] = origin.twin.stride(own[label][0])
    twin = torch.empty_strided(out.shape, strides, device="meta")
    return origin._replace(twin=twin, pure=pure)


def _moved_origins(
    origin: Origin, func: Any, rest: Any, kwargs: Any, outs: list[Tensor]
) -> list[Origin]:
    """The origins of views of a parameter, or of the rows that a tensor picks from it."""
    twin = origin.twin
    if func.__name__ == "contiguous":
        return [origin]
    if any(not x.is_floating_point() for x in tensors_in((rest, kwargs))):
        picked = twin.ndim - 1 <= outs[0].ndim and outs[0].shape[1 - twin.ndim :] == twin.shape[1:]
        return [origin._replace(twin=twin[0].expand(outs[0].shape))] if picked else []
    base = twin.as_strided(twin.shape, twin.stride())  # the op may be in place
    try:
        views = list(tensors_in(func(base, *rest, **kwargs)))
    except RuntimeError:
        return []
    shared = all(x.untyped_storage() is twin.untyped_storage() for x in views)
    return [origin._replace(twin=x) for x in views] if shared else []
