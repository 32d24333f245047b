"""Says which part of a parameter a view of it shows."""

from typing import NamedTuple

import torch
from torch import Tensor


class Cut(NamedTuple):
    """A parameter's dim, as a view sees it: place `i` is at the view's `i // step % size`.

    So a view of one of several stacked experts, or of q in a fused weight, stands for them all.
    """

    dim: int
    step: int
    size: int

    def spread(self, labels: Tensor, shape: torch.Size) -> Tensor:
        """A label for each place in the parameter's dim, from one for each place in the view's."""
        if self.size == shape[self.dim]:
            return labels
        return labels[torch.arange(shape[self.dim]) // self.step % self.size]


class Origin(NamedTuple):
    """The parameter behind a tensor."""

    path: str
    shape: torch.Size
    twin: Tensor
    """A meta tensor that has been through the same views. Its strides say where each dim went."""
    pure: bool = True
    """Whether it is still a weight, and not an activation that was computed from one."""

    def cut(self, dim: int, width: int = 1) -> Cut | None:
        """Where a dim of the tensor lies in the parameter, counted in blocks of `width`."""
        size, stride = self.twin.shape[dim] // width, self.twin.stride(dim) * width
        for own, length in enumerate(self.shape) if size > 1 and stride else ():
            step, rest = divmod(stride, max(self.shape[own + 1 :].numel(), 1))
            if not rest and length and not length % (step * size):
                return Cut(own, step, size)
        return None
