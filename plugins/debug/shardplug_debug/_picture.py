"""Draws which rank holds which part of a tensor, from its layout alone."""

import itertools
import math
from dataclasses import dataclass

from torch import Tensor

from shardplug import Layout, PartialTensor, layout_of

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

    Print it, or let a notebook show it. Ranks have their global numbers, as in placements.
    """
    layout = x if isinstance(x, Layout) else layout_of(x)
    if layout is None:
        if not isinstance(x, Tensor):
            raise TypeError(f"picture needs a tensor or a Layout, not {type(x).__name__}")
        pending = isinstance(x, PartialTensor) and x.is_pending
        held = "a term of the sum" if pending else "all of it"
        return Picture(f"{list(x.shape)}: every rank holds {held}")
    shape, ranks = list(layout.shape), layout.group.ranks
    if 0 in shape:
        return Picture(f"{shape}: it has no elements")
    if not shape:
        return Picture(f"[]: rank {ranks[layout.boxes[0].rank]} holds it")

    # Two dims are drawn: the split ones, and if there are fewer than two, the last ones.
    cut = [d for d, size in enumerate(shape) if any(box.sizes[d] != size for box in layout.boxes)]
    dims = sorted(list(dict.fromkeys([*cut, *reversed(range(len(shape)))]))[:2])
    down, across = dims if len(dims) == 2 else (None, dims[0])
    rows, columns = _runs(layout, down), _runs(layout, across)

    def owners(row: _Run, column: _Run) -> tuple[int, ...]:
        if row is None or column is None:
            return ()
        corner = {across: column[0]} | ({} if down is None else {down: row[0]})
        boxes = (
            box
            for box in layout.boxes
            if all(0 <= at - box.offsets[d] < box.sizes[d] for d, at in corner.items())
        )
        return tuple(sorted({ranks[box.rank] for box in boxes}))

    title = f"{shape}" + ("" if down is None else f": dim {down} down, dim {across} across")
    title += "".join(f", dim {d} is cut too" for d in cut if d not in dims)
    sizes = [f"rank {r} has {math.prod(layout.shape_on(i)):,}" for i, r in enumerate(ranks)]
    return Picture(
        title,
        tuple(map(_label, columns)),
        tuple(
            ("" if down is None else _label(row), tuple(owners(row, each) for each in columns))
            for row in rows
        ),
        f"elements: {', '.join(sizes[:_MOST])}{', ...' * (len(sizes) > _MOST)}",
    )


def _runs(layout: Layout, dim: int | None) -> list[_Run]:
    """Return the ranges of a dim within which no shard starts or ends."""
    if dim is None:
        return [(0, 1)]
    edges = sorted({layout.shape[dim], *(box.offsets[dim] for box in layout.boxes)})
    runs: list[_Run] = list(itertools.pairwise(edges))
    return runs if len(runs) <= _MOST else [*runs[: _MOST - 2], None, runs[-1]]


def _label(run: _Run) -> str:
    return "..." if run is None else f"{run[0]}:{run[1]}"


def _text(ranks: tuple[int, ...]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else "..."


def _cell(ranks: tuple[int, ...]) -> str:
    # The golden angle keeps the hues of any few ranks apart.
    colour = f"hsl({ranks[0] * 137 % 360},70%,80%)" if len(ranks) == 1 else "#eee"
    style = f"background:{colour};color:#000;text-align:center;padding:1em;border:1px solid #fff"
    return f'<td style="{style}">{_text(ranks)}</td>'
