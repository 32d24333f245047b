"""Prints tables, and detects an output pipe that has closed."""

import select
from collections.abc import Mapping, Sequence
from typing import Any

from shardplug import format_table


def print_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Print these keys of each row in aligned columns, under the keys in capitals."""
    lines = [[column.upper() for column in columns]]
    lines += [[_cell(row[column]) for column in columns] for row in rows]
    print(format_table(lines))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        value = ", ".join(value)
    return "-" if value in (None, "") else str(value)


def reader_has_left() -> bool:
    """Whether standard output is a pipe whose reader has closed it, as `head` does."""
    if not hasattr(select, "poll"):
        return True  # Windows cannot tell, and this is the likeliest cause of a broken pipe
    poll = select.poll()
    poll.register(1, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))
