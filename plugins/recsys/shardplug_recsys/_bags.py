"""The one form that ids take inside this package."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Bags(NamedTuple):
    """Bag b is `ids[offsets[b] : offsets[b + 1]]`. Both are flat, contiguous and int64."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None = None

    @property
    def batch(self) -> int:
        """The number of bags."""
        return self.offsets.shape[0] - 1


def singles(ids: Tensor) -> Bags:
    """Put each id in a bag of its own."""
    return Bags(ids, torch.arange(ids.shape[0] + 1, device=ids.device))


def joined(parts: Sequence[Bags]) -> Bags:
    """The bags of all the parts, in order."""
    if len(parts) == 1:
        return parts[0]
    starts = itertools.accumulate((len(part.ids) for part in parts), initial=0)
    ends = [part.offsets[1:] + start for part, start in zip(parts, starts, strict=False)]
    weights = next((part.weights for part in parts if part.weights is not None), None)
    if weights is not None:
        weights = torch.cat(
            [weights.new_ones(len(x.ids)) if x.weights is None else x.weights for x in parts]
        )
    offsets = torch.cat([parts[0].offsets[:1], *ends])
    return Bags(torch.cat([part.ids for part in parts]), offsets, weights)
