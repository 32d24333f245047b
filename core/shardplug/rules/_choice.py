"""Choosing the label to split a call on. It reads only global metadata, so all ranks agree.

A label's size and its Split count blocks, which are single elements unless the label has a Ratio.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from shardplug._collectives.group import Group
from shardplug._layout import transfer
from shardplug._layout.layout import Layout
from shardplug._layout.split import Split
from shardplug.rules._dims import Dims, Label, base, place_of, width


@dataclass(frozen=True)
class Operand:
    """One tensor argument, as a meta tensor with its labels and its present layout."""

    meta: Tensor
    labels: Sequence[Label]
    layout: Layout | None
    written: bool
    aligned: bool

    def under(self, label: Label, split: Split) -> Layout | None:
        """The layout that it needs when `label` is split, or None if it is needed whole."""
        if (place := place_of(label, self.labels)) is None:
            return None
        return Layout(self.meta.shape, place[0], in_elements(split, place[1]))

    def splits(self) -> Iterator[tuple[Label, Split]]:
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
        return self.meta.nbytes * (split.group.size - 1)


def in_elements(split: Split, width: int) -> Split:
    """A Split of blocks, as a Split of a dim that has `width` elements in each block."""
    return split if width == 1 else cast(Split, split.scaled(width))


def choose(
    name: str, dims: Dims, operands: Sequence[Operand], group: Group
) -> tuple[Label, Split] | None:
    """The cheapest label and split, or None if the op must see its operands whole."""
    sizes = _sizes(name, operands)
    if any(x.written and x.layout is None for x in operands):
        return None
    free = [label for label in sizes if _is_free(label, dims, operands)]
    present = [(x, choice) for x in operands for choice in x.splits() if choice[0] in free]

    def moved(choice: tuple[Label, Split]) -> int:
        return sum(x.cost(*choice) for x in operands)

    # A split that moves no operand is the one the user chose, whatever its sum will cost later.
    for x, choice in sorted(present, key=lambda pair: not pair[0].written):
        if x.written or not moved(choice):
            return choice

    def cost(choice: tuple[Label, Split]) -> float:
        label, split = choice
        total = moved(choice)
        if label in dims.summed:
            output = dims.labels_of(0) or ()
            elements = math.prod(sizes.get(base(out), 1) * width(out) for out in output)
            total += 2 * (group.size - 1) * elements * operands[0].meta.itemsize
        # This fraction breaks ties, in favour of the split that shares the work most evenly.
        return total + max(split.sizes) / max(split.length, 1)

    held = {base(label) for x in operands if x.layout for label in x.labels}
    choices = [choice for _, choice in present]
    choices += [(k, Split.even(sizes[k], group)) for k in free if k in held and sizes[k] > 1]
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

    if any(count(x.labels) > 1 or (x.written and not count(x.labels)) for x in operands):
        return False
    if label in dims.summed:
        # A written operand cannot be left pending.
        return not any(x.written for x in operands)
    outputs = [dims.output] if dims.outputs is None else dims.outputs
    return all(labels is None or count(labels) == 1 for labels in outputs)
