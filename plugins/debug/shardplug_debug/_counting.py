"""Counts the collectives that a stretch of code causes."""

from dataclasses import dataclass, field

from shardplug import Group, Observer


@dataclass(eq=False)
class CollectiveCount(Observer):
    """What this rank took part in. A group of one rank never communicates."""

    calls: int = 0
    """Collectives that moved tensor data."""
    bytes: int = 0
    """The size of what this rank put into them, less what an all-to-all kept at home."""
    kinds: dict[str, int] = field(default_factory=dict)
    """`calls` by name, such as "all_reduce"."""
    checks: int = 0
    """Small exchanges that only compared the ranks' arguments."""
    axes: dict[tuple[int, ...], dict[str, int]] = field(default_factory=dict, repr=False)
    """`kinds` for each group, such as an axis of a mesh, by its global ranks."""

    def collective(self, group: Group, kind: str | None, nbytes: int) -> None:
        if kind is None:
            self.checks += 1
        else:
            self.calls += 1
            self.bytes += nbytes
            for kinds in (self.kinds, self.axes.setdefault(group.ranks, {})):
                kinds[kind] = kinds.get(kind, 0) + 1


def count_collectives() -> CollectiveCount:
    """A context manager that counts shardplug's collectives, backward passes included."""
    return CollectiveCount()
