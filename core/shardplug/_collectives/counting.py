"""Counts the collectives that a stretch of code causes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class CollectiveCount:
    """What this rank took part in. A group of one rank never communicates."""

    calls: int = 0
    """Collectives that moved tensor data."""
    bytes: int = 0
    """The size of what this rank put into them, less what an all-to-all kept at home."""
    kinds: dict[str, int] = field(default_factory=dict)
    """`calls` by name, such as "all_reduce"."""
    checks: int = 0
    """Small exchanges that only compared the ranks' arguments."""

    def _add(self, kind: str | None, nbytes: int) -> None:
        if kind is None:
            self.checks += 1
        else:
            self.calls += 1
            self.bytes += nbytes
            self.kinds[kind] = self.kinds.get(kind, 0) + 1


active: list[CollectiveCount] = []


@contextmanager
def count_collectives() -> Iterator[CollectiveCount]:
    """Count shardplug's collectives in this process, backward passes included."""
    count = CollectiveCount()
    active.append(count)
    try:
        yield count
    finally:
        active.remove(count)


def note(kind: str | None, nbytes: int) -> None:
    """Add a collective to the open counts. One with no kind is a check."""
    for count in active:
        count._add(kind, nbytes)
