"""Draws which rank holds which part of a tensor, from its layout alone."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shardplug import Box, Layout, Ranks, Split, layout_of, pending_groups
from shardplug_debug._axes import Coordinates, global_ranks, other_axes, over, positions

_MOST = 8  # With more rows, columns or ranks than this, some are left out.
_Run = tuple[int, int] | None  # A range of indices, or None for the ranges that are left out.


@dataclass(frozen=True, repr=False)
class Picture:
    """A drawing that shows as text in a terminal, and as a coloured table in a notebook."""

    title: str
    columns: tuple[str, ...] = ()
    rows: tuple[tuple[str, tuple[tuple[int, ...], ...]], ...] = ()
    """Each row's range, and the ranks in each of its cells."""
    shares: str = ""

    def __repr__(self) -> str:
        if not self.rows:
            return self.title
        margin = max(len(label) for label, _ in self.rows) + 1
        texts = [[_text(ranks) for ranks in cells] for _, cells in self.rows]
        widths = [max(map(len, column)) + 2 for column in zip(self.columns, *texts, strict=True)]
        rule = f"{'':{margin}}+{'+'.join('-' * width for width in widths)}+"
        lines = [
            self.title,
            f"{'':{margin}} {' '.join(map(str.center, self.columns, widths))}",
            rule,
        ]
        for (label, _), cells in zip(self.rows, texts, strict=True):
            lines += [f"{label:>{margin - 1}} |{'|'.join(map(str.center, cells, widths))}|", rule]
        return "\n".join(line.rstrip() for line in [*lines, self.shares] if line.strip())

    def _repr_html_(self) -> str:
        head = "".join(f'<th style="text-align:center">{label}</th>' for label in self.columns)
        body = "".join(
            f"<tr><th>{label}</th>{''.join(map(_cell, cells))}</tr>" for label, cells in self.rows
        )
        table = f"<table><tr><th></th>{head}</tr>{body}</table>" if body else ""
        return f"<div><p>{self.title}</p>{table}<p>{self.shares}</p></div>"


def picture(x: Tensor | Layout) -> Picture:
    """Draw which rank holds which part of a tensor. It sends nothing.

    Print it, or let a notebook show it. Ranks have their global numbers, as in placements. On a
    mesh, a cell names every rank that holds a replica of it.
    """
    if not isinstance(x, Tensor | Layout):
        raise TypeError(f"picture needs a tensor or a Layout, not {type(x).__name__}")
    layout, pending = (x, ()) if isinstance(x, Layout) else (layout_of(x), pending_groups(x))
    terms = " and".join(over(axis.ranks) for axis in pending)
    if layout is None:
        held = f"a term of the sum{terms}" if pending else "all of it"
        return Picture(f"{list(x.shape)}: every rank holds {held}")
    shape = list(layout.shape)
    if 0 in shape:
        return Picture(f"{shape}: it has no elements")
    mesh = _Mesh(layout, pending)
    if not shape:
        holders = mesh.holders({})
        return Picture(f"[]: {_text(holders)} hold{'s' * (len(holders) == 1)} it")

    # Two dims are drawn: the split ones, and if there are fewer than two, the last ones.
    cut = [d for d, size in enumerate(shape) if any(box.sizes[d] != size for box in mesh.boxes)]
    dims = sorted(list(dict.fromkeys([*cut, *reversed(range(len(shape)))]))[:2])
    down, across = dims if len(dims) == 2 else (None, dims[0])
    rows, columns = (_runs(mesh.boxes, shape, dim) for dim in (down, across))

    def owners(row: _Run, column: _Run) -> tuple[int, ...]:
        if row is None or column is None:
            return ()
        return mesh.holders({across: column[0]} | ({} if down is None else {down: row[0]}))

    title = f"{shape}" + ("" if down is None else f": dim {down} down, dim {across} across")
    title += "".join(f", dim {d} is cut too" for d in cut if d not in dims)
    title += "".join(f", replicated{over(axis.ranks)}" for axis in mesh.replicas)
    title += f", in terms of a sum{terms}" * bool(pending)
    title += ", with ranks numbered by their place on the mesh" * (not mesh.is_regular)
    first = sorted(mesh.ranks, key=mesh.ranks.__getitem__)[:_MOST]
    sizes = [f"rank {mesh.ranks[position]} has {mesh.elements(position):,}" for position in first]
    return Picture(
        title,
        tuple(map(_label, columns)),
        tuple(
            ("" if down is None else _label(row), tuple(owners(row, each) for each in columns))
            for row in rows
        ),
        f"elements: {', '.join(sizes)}{', ...' * (len(mesh.ranks) > _MOST)}",
    )


class _Mesh:
    """The ranks that hold a tensor: those of its own axes first, and then those of the others."""

    def __init__(self, layout: Layout, pending: Sequence[Ranks]) -> None:
        self._layout = layout
        self.replicas = other_axes([*layout.groups, *pending])
        axes = [*layout.groups, *pending, *self.replicas]
        ranks = global_ranks(axes)
        self.is_regular = ranks is not None
        self.ranks = ranks or {position: number for number, position in enumerate(positions(axes))}
        self._parts = [part.boxes for part in map(layout.along, layout.groups) if part]
        self.boxes = [box for boxes in self._parts for box in boxes]

    def holders(self, corner: dict[int, int]) -> tuple[int, ...]:
        """The ranks that hold an element with these indices on some of its dims."""
        owners = [
            {
                box.rank
                for box in boxes
                if all(0 <= at - box.offsets[d] < box.sizes[d] for d, at in corner.items())
            }
            for boxes in self._parts
        ]
        found = (rank for at, rank in self.ranks.items() if all(map(set.__contains__, owners, at)))
        return tuple(sorted(found))

    def elements(self, position: Coordinates) -> int:
        """How many elements the rank at this position holds."""
        layout = self._layout
        seen_from_there = [
            (dim, Split(split.runs(), Ranks(split.group.ranks, at)))
            for (dim, split), at in zip(layout.cuts, position, strict=False)
        ]
        there = Layout.from_cuts(layout.shape, seen_from_there)
        return math.prod(there.local_shape if there else layout.shape_on(position[0]))


def _runs(boxes: Sequence[Box], shape: Sequence[int], dim: int | None) -> list[_Run]:
    """Return the ranges of a dim within which no shard starts or ends."""
    if dim is None:
        return [(0, 1)]
    edges = sorted({shape[dim], *(box.offsets[dim] for box in boxes)})
    runs: list[_Run] = list(itertools.pairwise(edges))
    return runs if len(runs) <= _MOST else [*runs[: _MOST - 2], None, runs[-1]]


def _label(run: _Run) -> str:
    return "..." if run is None else f"{run[0]}:{run[1]}"


def _text(ranks: tuple[int, ...]) -> str:
    shown = ranks if len(ranks) <= _MOST else (*ranks[:3], "...", ranks[-1])
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, shown))}" if ranks else "..."


def _cell(ranks: tuple[int, ...]) -> str:
    # The golden angle keeps the hues of any few ranks apart.
    colour = f"hsl({ranks[0] * 137 % 360},70%,80%)" if ranks else "#eee"
    style = f"background:{colour};color:#000;text-align:center;padding:1em;border:1px solid #fff"
    return f'<td style="{style}">{_text(ranks)}</td>'
