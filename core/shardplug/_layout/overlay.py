"""Several Splits of one dim, each by another axis of a mesh. A rank holds what all give it."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from shardplug._layout.split import Split

Spans = tuple[tuple[int, int], ...]


def held(splits: Sequence[Split], length: int) -> Spans:
    """The runs that every one of the Splits gives this rank, as (start, stop)."""
    spans: Spans = ((0, length),) if length else ()
    for split in splits:
        spans = tuple(
            (max(start, split.cuts[i]), min(stop, split.cuts[i + 1]))
            for start, stop in spans
            for i in split.touching(start, stop)
            if split.owners[i] == split.group.rank
        )
    return spans


def within(split: Split, spans: Spans) -> Split:
    """How `split` divides the positions in `spans`, once those are laid end to end."""
    return Split((run for span in spans for run in split.runs(*span)), split.group)


def nested(splits: Sequence[Split], divide: Callable[[int], Split]) -> Split:
    """A Split for one more axis, which cuts each part that `splits` make by `divide(its size)`."""
    sizes = Counter[tuple[int, ...]]()
    for size, owners in _runs(splits):
        sizes[owners] += size
    inner = {size: divide(size) for size in {0, *sizes.values()}}
    done, runs = Counter[tuple[int, ...]](), []
    for size, owners in _runs(splits):
        runs += inner[sizes[owners]].runs(done[owners], done[owners] + size)
        done[owners] += size
    return Split(runs, inner[0].group)


def leaves_a_rank_empty(splits: Sequence[Split]) -> bool:
    """Whether some rank of the mesh gets no position."""
    return len({owners for _, owners in _runs(splits)}) < math.prod(x.group.size for x in splits)


def _runs(splits: Sequence[Split]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The size of each run that no Split cuts, and its owner on each axis."""
    for start, stop in itertools.pairwise(sorted({cut for x in splits for cut in x.cuts})):
        yield stop - start, tuple(x.owners[bisect.bisect_right(x.cuts, start) - 1] for x in splits)
