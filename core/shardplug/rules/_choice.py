"""Choosing the label that each axis splits. It reads only global metadata, so all ranks agree.

A label's size and its Split count blocks, which are single elements unless the label has a Ratio.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from torch import Tensor

from shardplug._collectives.axes import Axes
from shardplug._collectives.group import Group
from shardplug._layout import transfer
from shardplug._layout.layout import Layout
from shardplug._layout.split import Split
from shardplug.rules._dims import Dims, Label, base, place_of, width

Choice = tuple[Label, Split]


@dataclass(frozen=True)
class Operand:
    """One tensor argument, as a meta tensor with its labels and its present layout."""

    meta: Tensor
    labels: Sequence[Label]
    layout: Layout | None
    written: bool
    aligned: bool

    @property
    def role(self) -> str | None:
        """The role of its cut, once it has only one axis."""
        return self.layout.roles.get(self.layout.group) if self.layout else None

    def along(self, axis: Group) -> "Operand":
        """This operand as one axis sees it, which is plain if that axis does not cut it."""
        return replace(self, layout=self.layout and self.layout.along(axis))

    def under(self, label: Label, split: Split) -> Layout | None:
        """The layout that it needs when `label` is split, or None if it is needed whole."""
        if (place := place_of(label, self.labels)) is None:
            return None
        return Layout(self.meta.shape, place[0], in_elements(split, place[1]))

    def splits(self) -> Iterator[Choice]:
        """Each label and split under which none of this operand's data changes owner."""
        layout = self.layout
        if layout and layout.split and layout.dim is not None:
            for label in self.labels[layout.dim : layout.dim + 1]:
                if split := layout.split.scaled(1, width(label)):
                    yield base(label), split
            if len(layout.split.owners) == 1:
                for label, size in zip(self.labels, layout.shape, strict=False):
                    run = size // width(label), layout.split.owners[0]
                    yield base(label), Split([run], layout.group)

    def cost(self, label: Label, split: Split) -> int:
        """The bytes that all ranks would send to cut this operand as the choice needs."""
        if self.layout is None or self.aligned:
            return 0
        if target := self.under(label, split):
            return transfer.moved(self.layout, target) * self.meta.itemsize
        return 0 if self.role == "storage" else self.meta.nbytes * (split.group.size - 1)


def in_elements(split: Split, width: int) -> Split:
    """A Split of blocks, as a Split of a dim that has `width` elements in each block."""
    return split if width == 1 else cast(Split, split.scaled(width))


def choose(name: str, dims: Dims, operands: Sequence[Operand], axes: Axes) -> dict[Group, Choice]:
    """The label and split of each axis, in order. Over an axis that has none, all is gathered."""
    sizes, chosen = _sizes(name, operands), dict[Group, Choice]()
    seen = {axis: [x.along(axis) for x in operands] for axis in axes}
    by_claim = sorted(axes, key=lambda axis: all(x.role != "compute" for x in seen[axis]))

    def free(axis: Group) -> list[Label]:
        may_couple = not any(label in dims.coupled for label, _ in chosen.values())
        allowed = (label for label in sizes if may_couple or label not in dims.coupled)
        return [label for label in allowed if _is_free(label, dims, seen[axis])]

    for axis in by_claim:
        if choice := _as_it_is(free(axis), seen[axis]):
            chosen[axis] = choice
    for axis in (axis for axis in by_claim if axis not in chosen):
        taken = {label for label, _ in chosen.values()}.union(dims.coupled)
        if choice := _cheapest(free(axis), taken, sizes, dims, seen[axis], axis):
            chosen[axis] = choice
    return {axis: chosen[axis] for axis in axes if axis in chosen}


def _present(free: list[Label], operands: Sequence[Operand]) -> list[tuple[Operand, Choice]]:
    return [(x, choice) for x in operands for choice in x.splits() if choice[0] in free]


def _moved(choice: Choice, operands: Sequence[Operand]) -> int:
    return sum(x.cost(*choice) for x in operands)


def _as_it_is(free: list[Label], operands: Sequence[Operand]) -> Choice | None:
    """A split that must stay, or that moves nothing: the user's choice, whatever its sum costs."""

    def turn(pair: tuple[Operand, Choice]) -> tuple[bool, ...]:
        return not pair[0].written, pair[0].role != "compute", pair[0].role == "storage"

    for x, choice in sorted(_present(free, operands), key=turn):
        if x.written or x.role == "compute" or not _moved(choice, operands):
            return choice
    return None


def _cheapest(
    free: list[Label],
    taken: set[Label],
    sizes: dict[Label, int],
    dims: Dims,
    operands: Sequence[Operand],
    axis: Group,
) -> Choice | None:
    """The split that sends the fewest bytes. It makes no new split of a label that is `taken`."""

    def cost(choice: Choice) -> float:
        label, split = choice
        total = _moved(choice, operands)
        if label in dims.summed:
            output = dims.labels_of(0) or ()
            elements = math.prod(sizes.get(base(out), 1) * width(out) for out in output)
            total += 2 * (axis.size - 1) * elements * operands[0].meta.itemsize
        # This fraction breaks ties, in favour of the split that shares the work most evenly.
        return total + max(split.sizes) / max(split.length, 1)

    held = {base(label) for x in operands if x.layout for label in x.labels} - taken
    choices = [choice for _, choice in _present(free, operands)]
    choices += [(k, Split.even(sizes[k], axis)) for k in free if k in held and sizes[k] > 1]
    return min(choices, key=cost, default=None)


def _sizes(name: str, operands: Sequence[Operand]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for x in operands:
        mismatch = len(x.labels) > x.meta.ndim or any(
            label is not None
            and sizes.setdefault(base(label), size // width(label)) * width(label) != size
            for label, size in zip(x.labels, x.meta.shape, strict=False)
        )
        if mismatch:
            shapes = " and ".join(str(list(x.meta.shape)) for x in operands)
            raise RuntimeError(f"{name}: the shapes {shapes} do not fit together")
    return sizes


def _is_free(label: Label, dims: Dims, operands: Sequence[Operand]) -> bool:
    """Whether the op can work on each part of this label's dim by itself."""

    def count(labels: Sequence[Label]) -> int:
        return list(map(base, labels)).count(label)

    if any(count(x.labels) > 1 for x in operands):
        return False
    if label in dims.coupled:
        return True
    if any(x.written and not (x.layout and count(x.labels)) for x in operands):
        return False
    if label in dims.summed:
        # A written operand cannot be left pending.
        return not any(x.written for x in operands)
    outputs = [dims.output] if dims.outputs is None else dims.outputs
    return all(labels is None or count(labels) == 1 for labels in outputs)
