"""The description of one call: a label for each dim, as in einsum."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

Label = Hashable
Labels = Sequence[Label]


@dataclass(frozen=True)
class Ratio:
    """Labels a dim whose size is `times / per` of another label's, and which is split with it.

    `Ratio("i", per=32)` has one element for each 32 consecutive positions of "i", as grouped
    scales do. Every cut of "i" then falls on a multiple of 32.
    """

    label: Label
    times: int = 1
    per: int = 1

    def __post_init__(self) -> None:
        is_whole = all(isinstance(n, int) and n > 0 for n in (self.times, self.per))
        if not is_whole or self.label is None or isinstance(self.label, Ratio):
            raise ValueError(f"a Ratio takes a plain label and positive integers, not {self}")


def base(label: Label) -> Label:
    """The label that a dim is split with."""
    return label.label if isinstance(label, Ratio) else label


def width(label: Label) -> int:
    """After `Dims.in_blocks`: how many of a dim's elements are in each block."""
    return label.times if isinstance(label, Ratio) else 1


@dataclass(frozen=True)
class Dims:
    """How a call's dims correspond.

    Dims with one label have one size and are split together. A label may be split if every output
    has it, or if it is `summed`. Dims labelled None, dims after the last label given and tensors
    that are not listed stay whole. A sum is split only if every tensor is listed, or is `added`.
    """

    inputs: Mapping[Tensor, Labels]
    output: Labels = ()
    """The labels of every output."""
    outputs: Sequence[Labels | None] | None = None
    """The labels of each output in turn, instead. None marks one that is the same on all ranks."""
    summed: Collection[Label] = ()
    """Labels that the op sums over. Splitting one gives a PartialTensor."""
    added: Sequence[Tensor | None] = ()
    """Inputs that are added after that sum, and so must be counted once."""
    aligned: Sequence[Tensor] = ()
    """Unlabelled sharded inputs to pass unmoved, once `layout_of` has shown that they fit."""
    like: Tensor | None = None
    """The input whose order in memory the outputs take. With none, they are contiguous."""
    pad: bool = False
    """Whether a rank that holds nothing must run on a slice of zeros, to get the right shape."""
    view: bool | None = None
    """Whether the dense outputs are views. Set it if the kernel may decide otherwise on a shard."""
    coupled: Collection[Label] = ()
    """Labels whose parts the op must combine, which its implementation for one axis can do.

    One axis may stay on such a label. That implementation then gets tensors with only this axis,
    so the rule declines a call that has no other.
    """

    def labels_of(self, output: int) -> Labels | None:
        """The labels of one output."""
        return self.output if self.outputs is None else self.outputs[output]

    def keeping_whole(self, labels: Collection[Label]) -> "Dims":
        """These Dims with None in place of some labels, and of the ratios to them."""
        return self._relabelled(lambda label: None if base(label) in labels else label)

    def in_blocks(self) -> "Dims":
        """These Dims with each label counting blocks: the smallest parts that it can be cut into.

        Every Ratio is then a whole multiple. A label whose dims are not in their stated ratios, as
        when the last group is short, is kept whole. The op itself judges such shapes.
        """
        rows = [*self.inputs.values(), self.output, *filter(None, self.outputs or ())]
        blocks: dict[Label, int] = {}
        for ratio in (label for row in rows for label in row if isinstance(label, Ratio)):
            step = ratio.per // math.gcd(ratio.times, ratio.per)
            blocks[ratio.label] = math.lcm(blocks.get(ratio.label, 1), step)
        if not blocks:
            return self

        def counted(label: Label) -> Label:
            if base(label) not in blocks:
                return label
            ratio = label if isinstance(label, Ratio) else Ratio(label)
            return Ratio(ratio.label, blocks[ratio.label] * ratio.times // ratio.per)

        dims, counts, uneven = self._relabelled(counted), dict[Label, int](), set()
        for x, labels in dims.inputs.items():
            for label, size in zip(labels, x.shape, strict=False):
                count, rest = divmod(size, width(label))
                if base(label) in blocks and (
                    rest or counts.setdefault(base(label), count) != count
                ):
                    uneven.add(base(label))
        return dims.keeping_whole(uneven)

    def _relabelled(self, change: Callable[[Label], Label]) -> "Dims":
        def changed(labels: Any) -> Any:
            return None if labels is None else list(map(change, labels))

        inputs = {x: changed(labels) for x, labels in self.inputs.items()}
        outputs = None if self.outputs is None else list(map(changed, self.outputs))
        return replace(self, inputs=inputs, output=changed(self.output), outputs=outputs)


def broadcast(*shapes: Sequence[int]) -> tuple[list[Label], list[list[Label]]]:
    """Labels for the result of broadcasting, and for each shape. They are -n to -1."""
    ndim = max(map(len, shapes), default=0)
    sizes = dict.fromkeys(range(-ndim, 0), 1)
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if shape[dim] != 1 and sizes[dim] not in (1, shape[dim]):
                raise RuntimeError(
                    f"The size of tensor a ({sizes[dim]}) must match the size of tensor b "
                    f"({shape[dim]}) at non-singleton dimension {ndim + dim}"
                )
            sizes[dim] = sizes[dim] if shape[dim] == 1 else shape[dim]
    return list(sizes), [
        [dim if shape[dim] == sizes[dim] else None for dim in range(-len(shape), 0)]
        for shape in shapes
    ]


def place_of(label: Label, labels: Labels) -> tuple[int, int] | None:
    """The first dim that is split with `label`, and its width. None if there is no such dim."""
    return next(((dim, width(own)) for dim, own in enumerate(labels) if base(own) == label), None)
