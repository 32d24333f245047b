"""Chooses where tables go. It is integer arithmetic on sizes, so every rank finds the same plan."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from shardplug import format_table

KINDS = ("table_wise", "row_wise", "column_wise", "replicated")

#: One of `KINDS`, the rank that gets the whole table, or the number of rows for each rank.
Placement = str | int | Sequence[int]

# How far over its share of the work, or of the memory, a whole table may take a rank.
_SLACK_PERCENT = 15
# A narrower run of columns wastes much of each read from memory.
_NARROWEST_BYTES = 128
_SMALL_BYTES = 2**20


class Needs(NamedTuple):
    """What the planner knows of a table."""

    shape: tuple[int, int]
    itemsize: int
    state_per_value: int
    state_per_row: int
    work: int
    """In proportion to the bytes that a sample reads."""
    frozen: bool
    placement: Placement | None

    def nbytes(self, rows: int, columns: int) -> int:
        return rows * (columns * (self.itemsize + self.state_per_value) + self.state_per_row)


@dataclass(frozen=True)
class Cut:
    """How one table is placed."""

    kind: str
    shape: tuple[int, int]
    sizes: tuple[int, ...]
    """Each rank's number of rows, or of columns if it is column-wise."""
    nbytes: tuple[int, ...] = ()

    @property
    def dim(self) -> int:
        return int(self.kind == "column_wise")

    @property
    def placement(self) -> Placement:
        """The `placement=` option that gives this cut."""
        if self.kind == "table_wise":
            return self.sizes.index(self.shape[0])
        return self.sizes if self.kind == "row_wise" else self.kind

    def parts(self) -> dict[int, tuple[range, range]]:
        """The rows and columns of each rank that takes part in look-ups."""
        rows, columns = map(range, self.shape)
        if self.kind == "replicated":
            return dict.fromkeys(range(len(self.sizes)), (rows, columns))
        edges = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        runs = dict(enumerate(itertools.starmap(range, edges)))
        if self.dim:  # even a rank with no column keeps row-wise Adagrad's sums
            return {rank: (rows, run) for rank, run in runs.items()}
        return {rank: (run, columns) for rank, run in runs.items() if run}


@dataclass(frozen=True)
class TablePlan:
    """Where each table of a collection goes. It prints as a table."""

    cuts: Mapping[str, Cut]

    @property
    def placement(self) -> dict[str, Placement]:
        """The `placement=` with which a sharder follows this plan."""
        return {name: cut.placement for name, cut in self.cuts.items()}

    @property
    def bytes_per_rank(self) -> list[int]:
        """What each rank holds, with the fused optimizer's state."""
        return list(map(sum, zip(*(cut.nbytes for cut in self.cuts.values()), strict=True)))

    def __str__(self) -> str:
        totals = self.bytes_per_rank
        lines = [["table", "shape", "placement", *(f"rank {r}" for r in range(len(totals)))]]
        for name, cut in self.cuts.items():
            held = (f"{n:,}" if n else "-" for n in cut.nbytes)
            lines.append([name, "{:,} x {}".format(*cut.shape), cut.kind, *held])
        lines.append(["(bytes)", "", "", *(f"{n:,}" for n in totals)])
        return format_table(lines, align_right=range(3, len(lines[0])))


def plan_tables(
    tables: Mapping[str, Needs],
    used: Sequence[int],
    limit: int | None,
    portions: Sequence[float] | None = None,
) -> TablePlan:
    """The fastest plan that stays within `limit` on top of `used`, or else the closest one.

    `portions` has each rank's fraction of the work, if the ranks are unequal.
    """
    speeds = [max(round(each * 2**20), 1) for each in portions] if portions else [1] * len(used)
    total = sum(used) + sum(x.nbytes(*x.shape) for x in tables.values())
    fair = [max(share, max(used) + _SMALL_BYTES) for share in _with_slack(total, speeds)]
    if limit is None:
        return _Draft(tables, used, speeds, fair).plan
    # First keep the memory in proportion too, then use all of it, and last give up on speed.
    for room in ([min(each, limit) for each in fair], [limit] * len(used)):
        draft = _Draft(tables, used, speeds, room)
        if max(draft.used) <= limit:
            return draft.plan
    none = [0] * len(used)
    drafts = (_Draft(tables, used, speeds, none, by_columns) for by_columns in (False, True))
    return min(drafts, key=lambda draft: max(draft.used)).plan


def _with_slack(total: int, speeds: Sequence[int]) -> list[int]:
    """Each rank's share of `total`, and the slack on top."""
    return [total * speed * (100 + _SLACK_PERCENT) // (100 * sum(speeds)) for speed in speeds]


class _Draft:
    """Places the tables one by one, the busiest first. With no room, it only levels the memory."""

    def __init__(
        self,
        tables: Mapping[str, Needs],
        used: Sequence[int],
        speeds: Sequence[int],
        room: Sequence[int],
        by_columns: bool = False,
    ) -> None:
        self.used, self.speeds, self.room, self.by_columns = list(used), speeds, room, by_columns
        self.ranks = range(len(used))
        self.work = [0] * len(used)
        self.share = _with_slack(sum(x.work for x in tables.values()), speeds)

        order = sorted(tables, key=lambda name: self._turn(tables[name]))
        cuts = {name: self._place(tables[name]) for name in order}
        self.plan = TablePlan({name: cuts[name] for name in tables})

    def _turn(self, x: Needs) -> tuple[int, ...]:
        """Sort key that puts first the tables for which the planner has the least choice."""
        divisible = x.placement in (None, "row_wise")
        choice = 2 if divisible else 1 if x.placement == "table_wise" else 0
        size = x.nbytes(*x.shape)
        if any(self.room):
            return choice, -x.work, -size
        # Memory is short, so keep the narrowest rows to fill the last gaps.
        return choice, -(x.nbytes(1, x.shape[1]) if divisible else size)

    def _place(self, x: Needs) -> Cut:
        """Cut a table, and add its bytes and work to the ranks'."""
        cut = _costed(x, self._choose(x))
        parts = len(self.ranks) if cut.kind == "replicated" else 1
        for rank in self.ranks:
            self.used[rank] += cut.nbytes[rank]
            self.work[rank] += x.work * cut.sizes[rank] // (x.shape[cut.dim] * parts)
        return cut

    def _choose(self, x: Needs) -> Cut:
        (rows, columns), wish, count = x.shape, x.placement, len(self.ranks)
        by_columns = Cut("column_wise", x.shape, _divided(columns, [1] * count))
        replicated = Cut("replicated", x.shape, (rows,) * count)
        if isinstance(wish, int):
            return self._whole(x, wish)
        if wish is not None and not isinstance(wish, str):
            return Cut("row_wise", x.shape, tuple(wish))
        if wish in ("column_wise", "replicated"):
            return by_columns if wish == "column_wise" else replicated
        if wish == "row_wise":
            return self._by_rows(x)

        size = x.nbytes(rows, columns)
        roomy = [rank for rank in self.ranks if self.used[rank] + size <= self.room[rank]]
        if roomy:
            ends = {rank: Fraction(self.work[rank] + x.work, self.speeds[rank]) for rank in roomy}
            rank = min(roomy, key=lambda rank: (ends[rank], self.used[rank]))
        else:
            rank = min(self.ranks, key=self.used.__getitem__)
        if wish == "table_wise" or count == 1:
            return self._whole(x, rank)
        # Every replica of a trained table makes the whole update, so only frozen ones gain.
        if x.frozen and size <= _SMALL_BYTES and len(roomy) == count:
            return replicated
        if roomy and self.work[rank] + x.work <= self.share[rank]:
            return self._whole(x, rank)
        # Columns share the work evenly however skewed the ids are, and each sum travels once.
        wide = columns // count * x.itemsize >= _NARROWEST_BYTES and not x.state_per_row
        if self.by_columns or (wide and len(set(self.speeds)) == 1 and self._fits(x, by_columns)):
            return by_columns
        return self._by_rows(x)

    def _whole(self, x: Needs, owner: int) -> Cut:
        return Cut("table_wise", x.shape, tuple(x.shape[0] * (r == owner) for r in self.ranks))

    def _by_rows(self, x: Needs) -> Cut:
        """Cut by rows: by speed if that fits, or else so that the ranks end up equally full."""
        rows, columns = x.shape
        cut = Cut("row_wise", x.shape, _divided(rows, self.speeds))
        if self._fits(x, cut):
            return cut
        row = x.nbytes(1, columns)

        def up_to(level: int) -> list[int]:
            return [max(0, (level - used) // row) for used in self.used]

        low, high = 0, max(self.used) + rows * row
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if sum(up_to(middle)) >= rows else (middle, high)
        sizes = up_to(low)
        for rank, most in enumerate(up_to(high)):
            sizes[rank] += most > sizes[rank] and sum(sizes) < rows
        return replace(cut, sizes=tuple(sizes))

    def _fits(self, x: Needs, cut: Cut) -> bool:
        ranks = zip(self.used, _costed(x, cut).nbytes, self.room, strict=True)
        return all(used + more <= room for used, more, room in ranks)


def _divided(length: int, speeds: Sequence[int]) -> tuple[int, ...]:
    """Sizes in proportion to the speeds. The first ranks get what is left over."""
    sizes = [length * speed // sum(speeds) for speed in speeds]
    return tuple(size + (rank < length - sum(sizes)) for rank, size in enumerate(sizes))


def _costed(x: Needs, cut: Cut) -> Cut:
    """The cut with each rank's bytes filled in."""
    rows, columns = x.shape
    nbytes = (x.nbytes(rows, n) if cut.dim else x.nbytes(n, columns) for n in cut.sizes)
    return replace(cut, nbytes=tuple(nbytes))
