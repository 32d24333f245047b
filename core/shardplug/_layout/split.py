"""How one dimension of a tensor is divided among ranks."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NoReturn
from weakref import WeakValueDictionary

import torch

from shardplug import _streams
from shardplug._layout import caches
from shardplug._layout.ranks import Ranks


class Interned:
    """A frozen value. Equal values are one object, so they compare and hash by identity."""

    _pool: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    def __deepcopy__(self, memo: object) -> Any:
        return self


class Split(Interned):
    """A dimension cut into runs of consecutive positions, each of which one rank owns.

    It is made from (size, owner) pairs in order, where owners are numbered within `group`. Empty
    runs are dropped, and neighbours with one owner are joined. A rank stores its runs end to end.
    """

    group: Any
    """The `Ranks` that it was made with. For the layout of a tensor, that is always a `Group`."""
    cuts: tuple[int, ...]
    """Run i is `cuts[i]:cuts[i + 1]`."""
    owners: tuple[int, ...]
    length: int
    sizes: tuple[int, ...]
    """How much each rank holds."""
    local_size: int
    spans: tuple[tuple[int, int], ...]
    """This rank's runs, as (start, stop)."""

    def __new__(cls, runs: Iterable[tuple[int, int]], group: Ranks) -> "Split":
        cuts, owners = [0], list[int]()
        for size, owner in runs:
            if size < 0 or not 0 <= owner < group.size:
                raise ValueError(f"bad run of {size} on rank {owner}, in {group.size} ranks")
            if size and owners and owners[-1] == owner:
                cuts[-1] += size
            elif size:
                cuts.append(cuts[-1] + size)
                owners.append(owner)
        key = tuple(cuts), tuple(owners), group
        if (self := cls._pool.get(key)) is None:
            caches.charge(512 + 128 * len(owners) + 8 * group.size, group)
            self = cls._pool[key] = super().__new__(cls)
            vars(self).update(cuts=key[0], owners=key[1], group=group, length=cuts[-1])
            sizes = [0] * group.size
            for start, stop, owner in self:
                sizes[owner] += stop - start
            spans = tuple((start, stop) for start, stop, owner in self if owner == group.rank)
            vars(self).update(sizes=tuple(sizes), local_size=sizes[group.rank], spans=spans)
        return self

    @classmethod
    def even(cls, length: int, group: Ranks) -> "Split":
        """A Split with one run for each rank, whose sizes differ by at most one."""
        size, extra = divmod(length, group.size)
        return cls(((size + (rank < extra), rank) for rank in range(group.size)), group)

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """Each run's start, stop and owner."""
        return zip(self.cuts, self.cuts[1:], self.owners, strict=False)

    def __repr__(self) -> str:
        runs = [f"{start}:{stop} on {owner}" for start, stop, owner in itertools.islice(self, 8)]
        return f"Split({', '.join(runs)}{', ...' * (len(self.owners) > 8)})"

    def runs(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        """The (size, owner) pairs of `start:stop`, from which to build another Split."""
        stop = self.length if stop is None else stop
        return [
            (min(stop, self.cuts[i + 1]) - max(start, self.cuts[i]), self.owners[i])
            for i in self.touching(start, stop)
        ]

    def touching(self, start: int, stop: int) -> range:
        """The numbers of the runs that overlap `start:stop`."""
        if start >= stop:
            return range(0)
        return range(bisect.bisect_right(self.cuts, start) - 1, bisect.bisect_left(self.cuts, stop))

    def scaled(self, times: int, per: int = 1) -> "Split | None":
        """A Split with every cut multiplied by `times / per`, or None if one is not an integer."""
        if any(cut * times % per for cut in self.cuts):
            return None
        return Split(((size * times // per, owner) for size, owner in self.runs()), self.group)

    def local_position(self, position: int) -> int:
        """How many of this rank's elements lie before a global position."""
        return sum(min(stop, position) - start for start, stop in self.spans if start < position)

    def positions(self, device: torch.device | str, rank: int | None = None) -> torch.Tensor:
        """The global position of each element that a rank holds, by default this rank."""
        spans = self.spans
        if rank is not None:
            if rank not in range(self.group.size):
                raise ValueError(f"rank is {rank!r}, but the group has {self.group.size} ranks")
            spans = tuple((start, stop) for start, stop, owner in self if owner == rank)
        return torch.cat([torch.arange(*span, device=device) for span in spans or [(0, 0)]])

    def locate(self, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Whether this rank holds each global position, and its local position (0 if not held)."""
        if len(self.spans) <= 1:
            start, stop = self.spans[0] if self.spans else (0, 0)
            held = (index >= start) & (index < stop)
            return held, (index - start) * held
        starts, stops = (_streams.integers(ends, index) for ends in zip(*self.spans, strict=True))
        run = (torch.bucketize(index.contiguous(), starts, right=True) - 1).clamp_(min=0)
        held = (index >= starts[run]) & (index < stops[run])
        shift = (stops - starts).cumsum(0, dtype=index.dtype) - stops
        return held, (index + shift[run]) * held
