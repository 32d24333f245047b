"""Reads a rule's `Dims` for one call, and lines up the labels of its operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplug import rules
from shardplug.rules import Dims, Label, Ratio

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}

#: For each of a rule's labels: the tensor's dim that has it, and the width of a block there.
Places = dict[Label, tuple[int, int]]


class Described(NamedTuple):
    """A rule's `Dims` for one call, with an entry for each tensor in the order of the arguments."""

    inputs: list[Places]
    outputs: list[Places]
    added: list[bool]
    """Whether each input is added after the sum, as a bias is."""
    summed: frozenset[Label]
    coupled: frozenset[Label]

    @property
    def axes(self) -> list[Label]:
        """The labels that may be split. Lined-up tensors have one dim for each."""
        return list(dict.fromkeys(label for places in self.inputs for label in places))


def describe(rule: Callable[..., Any], args: Any, kwargs: Any, outputs: int) -> Described | None:
    """Ask a rule about a call that gave so many outputs. None if it declines."""
    kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
    args, kwargs = rules.map_tensors(on_meta, (args, kwargs))
    if not isinstance(dims := rule(*args, **kwargs), Dims):
        return None
    dims, tensors = dims.in_blocks(), list(rules.tensors_in((args, kwargs)))
    results = [dims.labels_of(index) for index in range(outputs)]
    made = [_places(labels) for labels in results if labels is not None]
    combined = {*dims.summed, *dims.coupled}
    inputs = [
        {
            label: place
            for label, place in _places(dims.inputs.get(x, ())).items()
            if label in combined or all(label in places for places in made)
        }
        for x in tensors
    ]
    added = [any(x is y for y in dims.added) for x in tensors]
    placed = [_places(labels or ()) for labels in results]
    return Described(inputs, placed, added, frozenset(dims.summed), frozenset(dims.coupled))


def on_meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _places(labels: Sequence[Label]) -> Places:
    """Where each label is. One that is on two dims, as a diagonal's, cannot be split."""
    bases = [label.label if isinstance(label, Ratio) else label for label in labels]
    return {
        base: (dim, label.times if isinstance(label, Ratio) else 1)
        for dim, (base, label) in enumerate(zip(bases, labels, strict=True))
        if base is not None and bases.count(base) == 1
    }


def lined_up(labels: Tensor, places: Places, axes: list[Label]) -> Tensor:
    """An operand's labels with a dim for each axis, and a last one for all that must stay whole."""
    for dim, width in places.values():
        if labels.shape[dim] > 1 < width:
            labels = labels.unflatten(dim, (-1, width)).movedim(dim + 1, -1)
    own = [places[axis][0] for axis in axes if axis in places]
    sizes = [labels.shape[places[axis][0]] if axis in places else 1 for axis in axes]
    rest = [dim for dim in range(labels.ndim) if dim not in own]
    return labels.permute(*own, *rest).reshape(*sizes, -1)


def laid_out(labels: Tensor, places: Places, axes: list[Label], ndim: int) -> Tensor | None:
    """The labels of a result, from lined-up ones. None if it lacks an axis on which they vary."""
    varying = [axis for axis, size in zip(axes, labels.shape, strict=False) if size > 1]
    if not set(varying) <= places.keys():
        return None
    order = sorted(range(len(varying)), key=lambda at: places[varying[at]])
    shape = [1] * ndim
    for axis in varying:
        shape[places[axis][0]] = labels.shape[axes.index(axis)]
    labels = labels.squeeze().permute(order).reshape(shape)
    for dim, width in (places[axis] for axis in varying):
        labels = labels if width == 1 else labels.repeat_interleave(width, dim)
    return labels
