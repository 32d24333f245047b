"""All-gathers and reduce-scatters lists of tensors, in few collectives and with few copies.

All tensors here are local. Each comes with its *line*: the layout, with one axis, of what its
group holds together. So a parameter that is also cut over other axes needs no special care.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import Layout
from shardplug.collectives import Pending
from shardplug.rules import cached

# A tensor of this size travels alone, since packing it would cost more than another collective.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**19, 2**24
_Results = Pending[list[Tensor]]


def start_gathers(shards: list[Tensor], lines: list[Layout], overlap: bool) -> _Results:
    """Start to gather each shard into memory of its own. They must not be written meanwhile."""
    parcels = _parcels(shards, lines)
    return _in_order([(at, x.start_gather([shards[i] for i in at], overlap)) for at, x in parcels])


def start_sums(terms: list[Tensor], lines: list[Layout], overlap: bool) -> _Results:
    """Start to find this rank's shard of each sum. The terms must not be written meanwhile."""
    parcels = _parcels(terms, lines)
    return _in_order([(at, x.start_sum([terms[i] for i in at], overlap)) for at, x in parcels])


def _parcels(tensors: Sequence[Tensor], lines: Sequence[Layout]) -> list[tuple[list[int], Any]]:
    """The parcels in which these tensors travel, each with the positions of its tensors."""
    places: dict[Any, list[int]] = {}
    for at, (x, line) in enumerate(zip(tensors, lines, strict=True)):
        large = line.shape.numel() * x.itemsize >= (_CPU_BYTES if x.is_cpu else _ACCELERATOR_BYTES)
        places.setdefault(at if large else (x.dtype, x.device), []).append(at)
    return [(at, _parcel(*(lines[i] for i in at))) for at in places.values()]


def _in_order(started: list[tuple[list[int], _Results]]) -> _Results:
    def finish() -> list[Tensor]:
        found = {i: x for at, each in started for i, x in zip(at, each.wait(), strict=True)}
        return [found[i] for i in range(len(found))]

    return Pending(finish)


class _Parcel:
    """Tensors that share one collective. Its buffer has each rank's shards in turn."""

    def __init__(self, *lines: Layout) -> None:
        self.lines, self.group = lines, lines[0].group
        ranks = range(self.group.size)
        self.shapes = [[line.shape_on(rank) for line in lines] for rank in ranks]
        self.sizes = [sum(shape.numel() for shape in shapes) for shapes in self.shapes]
        (dim, split), *_ = lines[0].cuts
        in_order = math.prod(lines[0].shape[:dim]) == 1 and [*split.owners] == sorted(split.owners)
        #: Whether the buffer is just the one whole tensor, so that nothing need be copied.
        self.is_direct = len(lines) == 1 and in_order

    def start_gather(self, shards: list[Tensor], overlap: bool) -> _Results:
        mine = shards[0] if len(shards) == 1 else torch.cat([x.flatten() for x in shards])
        pending = self._start("all_gather", mine, overlap)

        def finish() -> list[Tensor]:
            flat = pending.wait()
            if self.is_direct:
                return [flat.view(self.lines[0].shape)]
            wholes = [flat.new_empty(line.shape) for line in self.lines]
            for part, slot in self._pairs(wholes, flat):
                part.copy_(slot)
            return wholes

        return Pending(finish)

    def start_sum(self, terms: list[Tensor], overlap: bool) -> _Results:
        flat = terms[0]
        if not self.is_direct:
            flat = flat.new_empty(sum(self.sizes))
            for part, slot in self._pairs(terms, flat):
                slot.copy_(part)
        pending = self._start("reduce_scatter", flat, overlap)
        return Pending(lambda: unflatten(pending.wait(), self.shapes[self.group.rank]))

    def _start(self, kind: str, x: Tensor, overlap: bool) -> Pending[Tensor]:
        if overlap:
            return getattr(self.group, f"start_{kind}")(x, self.sizes, copy=False)
        out = getattr(self.group, kind)(x, self.sizes)
        return Pending(lambda: out)

    def _pairs(self, wholes: list[Tensor], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each box of the whole tensors, with its place in the buffer."""
        for rank, run in enumerate(flat.split(self.sizes)):
            shards = unflatten(run, self.shapes[rank])
            for whole, line, shard in zip(wholes, self.lines, shards, strict=True):
                for box, piece in line.pieces(shard, rank).items():
                    yield box.of(whole), piece


_parcel = cached(_Parcel)


def unflatten(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """The tensors of these shapes that lie end to end in `flat`. Autograd sees no views in them."""
    runs = flat.split([shape.numel() for shape in shapes])
    return [run.view(shape).data for run, shape in zip(runs, shapes, strict=True)]
