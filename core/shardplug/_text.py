"""Formats sizes, ranks and tables for people. Commands use it, so it does not import torch."""

from collections.abc import Container, Sequence

_MOST_NAMED = 16  # ranks in one message


def format_bytes(count: int) -> str:
    """Write a size in the largest decimal unit that fits, such as "134.6 MB" or "48 bytes"."""
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            return f"{count / 1000**power:.4g} {unit}"
    return f"{count} bytes"


def format_ranks(ranks: Sequence[int], separator: str = ", ") -> str:
    """Name some ranks, as in "rank 1, rank 4". The text stays short in a large job."""
    names = [f"rank {rank}" for rank in ranks[:_MOST_NAMED]]
    more = [f"{len(ranks) - _MOST_NAMED} more"] if len(ranks) > _MOST_NAMED else []
    return separator.join(names + more)


def format_table(rows: Sequence[Sequence[str]], align_right: Container[int] = ()) -> str:
    """Line up rows of equal length in columns. `align_right` holds the numbers of columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'>' if i in align_right else '<'}{width}" for i, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
