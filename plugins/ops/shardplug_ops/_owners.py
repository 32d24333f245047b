"""What indexing along a cut dim needs: each position is read or written by the rank that holds it.

The axes that cut such a dim are called its owners. Any other axes go on splitting the work.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardplug import Group, Layout, PartialTensor, Split


def from_owners(
    values: Tensor, held: Tensor, owners: Sequence[Group], layout: Layout | None
) -> Tensor:
    """A tensor of which each element comes from the one rank of `owners` where `held` is true.

    `layout` is how other axes cut it.
    """
    if values.dtype is torch.bool:
        return from_owners(values.to(torch.uint8), held, owners, layout).bool()
    # Adding -0.0 changes nothing, not even the sign of a zero.
    return PartialTensor.from_local(values.masked_fill(~held, -0.0), tuple(owners), layout)


def beside(layout: Layout, dim: int, shape: Sequence[int]) -> Layout | None:
    """The layout of an operand that is whole along `dim`, and is cut as `layout` on the others.

    Those may be shorter in `shape`, which then lines up with their start.
    """
    cuts = [
        (d, Split(split.runs(0, shape[d]), split.group)) for d, split in layout.cuts if d != dim
    ]
    return Layout.from_cuts(shape, cuts)
