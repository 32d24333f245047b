"""The description of one call: a label for each dim, as in einsum."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

Label = Hashable
Labels = Sequence[Label]


@dataclass(frozen=True)
class Dims:
    """How a call's dims correspond.

    Dims with one label have one size and are split together. A label may be split if every output
    has it, or if it is `summed`. Dims labelled None, dims after the last label given and tensors
    that are not listed stay whole.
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

    def labels_of(self, output: int) -> Labels | None:
        """The labels of one output."""
        return self.output if self.outputs is None else self.outputs[output]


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
