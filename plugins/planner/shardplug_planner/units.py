"""Works out which features must be on one rank together.

Each output feature of a weight gets a label. Features that the model's arithmetic mixes are joined
into one unit, such as an attention head, or a gate row with its up row. A feature is called whole
if every rank needs it. A tensor of labels has size 1 in every dim along which it does not vary, so
it stays small for any length of input.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

#: The label of what every rank needs, and of what no weight has labelled.
WHOLE = 0


def compact(labels: Tensor) -> Tensor:
    """The same labels, with size 1 in every dim along which they do not vary."""
    for dim in range(labels.ndim):
        if labels.shape[dim] > 1:
            first = labels.narrow(dim, 0, 1)
            if not labels.stride(dim) or torch.equal(labels, first.expand_as(labels)):
                labels = first
    return labels


class Units:
    """Disjoint sets of labels, joined a tensor at a time. A set is known by its lowest label."""

    def __init__(self) -> None:
        self._count = 1
        self._parent = torch.zeros(1, dtype=torch.long)
        self._joined = torch.zeros(1, dtype=torch.bool)
        self._normalised = torch.zeros(1, dtype=torch.bool)

    def new(self, count: int) -> Tensor:
        """Fresh labels, each a unit of its own."""
        start, self._count = self._count, self._count + count
        if self._count > (size := len(self._parent)):
            blank = torch.zeros(2 * self._count - size, dtype=torch.bool)
            self._parent = torch.cat([self._parent, torch.arange(size, 2 * self._count)])
            self._joined = torch.cat([self._joined, blank])
            self._normalised = torch.cat([self._normalised, blank])
        return torch.arange(start, self._count)

    def find(self, labels: Tensor) -> Tensor:
        """The unit of each label."""
        roots = self._parent.take(labels)
        while not torch.equal(roots, above := self._parent.take(roots)):
            # Halving the paths keeps a long chain from taking a step for each link.
            self._parent[roots] = self._parent.take(above)
            roots = above
        return roots

    def live(self, labels: Tensor | None) -> Tensor | None:
        """The units of `labels`, or None if they are all whole."""
        if labels is None or not (roots := self.find(labels)).any():
            return None
        return compact(roots)

    def join(self, one: Tensor, other: Tensor) -> None:
        """Join the labels that line up when the two are broadcast. Whole features join nothing."""
        one, other = torch.broadcast_tensors(self.find(one), self.find(other))
        apart = (one != other) & (one != WHOLE) & (other != WHOLE)
        one, other = one[apart], other[apart]
        while len(one):
            low, high = torch.minimum(one, other), torch.maximum(one, other)
            self._parent.scatter_reduce_(0, high, low, "amin")
            self._joined[low] = True
            one, other = self.find(low), self.find(high)
            apart = one != other
            one, other = one[apart], other[apart]

    def drop(self, labels: Tensor | None) -> None:
        """Make these features whole, as every rank needs them."""
        if labels is not None:
            self._parent[self.find(labels)] = WHOLE

    def along(self, labels: Tensor | None, dims: Iterable[int]) -> Tensor | None:
        """Mix the features along `dims`. If that leaves nothing to split, they become whole."""
        if (labels := self.live(labels)) is None:
            return None
        dims = [dim % labels.ndim for dim in dims if labels.shape[dim] > 1]
        if not dims:
            return labels
        across = [d for d in range(labels.ndim) if labels.shape[d] > 1 and d not in dims]
        if across:
            # A part that is copied into every head would join them all.
            copied = labels.amax(across, keepdim=True) == labels.amin(across, keepdim=True)
            if not copied.all():
                self.drop(labels * copied)
                labels = labels * ~copied
        mixed = labels.amax(dims, keepdim=True)
        if _is_one_unit(mixed):
            self.drop(labels)
            return None
        self.join(labels, mixed)
        return self.live(mixed)

    def normalise(self, labels: Tensor | None, dims: Iterable[int]) -> Tensor | None:
        """Like `along`, for a mean or norm. One over all units needs only a small all-reduce."""
        dims = list(dims)
        if (labels := self.live(labels)) is None or not _is_one_unit(
            labels.amax(dims, keepdim=True)
        ):
            return self.along(labels, dims)
        self._normalised[labels] = True
        return None

    def is_latent(self, labels: Tensor) -> bool:
        """Whether these are one weight's outputs, only normalised, like a low-rank bottleneck's."""
        return bool((self._normalised[labels] & ~self._joined[labels]).any())

    def meet(self, one: Tensor | None, other: Tensor | None) -> Tensor | None:
        """The labels of an elementwise op's result."""
        one, other = self.live(one), self.live(other)
        if one is None or other is None:
            return other if one is None else one
        both = torch.maximum(one, other)
        # What meets every unit of the other side is needed everywhere, as one KV head is.
        for shared, rest in ((other, one), (one, other)):
            dims = [dim for dim in range(-both.ndim, 0) if _size(shared, dim) < both.shape[dim]]
            if dims and _is_one_unit(rest.expand_as(both).amax(dims)):
                self.drop(shared)
                return self.live(rest.expand_as(both))
        self.join(one, other)
        return self.live(both)


def _size(labels: Tensor, dim: int) -> int:
    return labels.shape[dim] if labels.ndim >= -dim else 1


def _is_one_unit(labels: Tensor) -> bool:
    """Whether there is at most one unit among them, beside what is whole."""
    return bool(((labels == labels.max()) | (labels == WHOLE)).all())
