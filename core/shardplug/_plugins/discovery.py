"""Lists the installed plugins without importing them."""

from collections import Counter
from dataclasses import dataclass

import importlib_metadata

from shardplug import settings


@dataclass(eq=False)
class Candidate:
    """An entry point, and what became of it."""

    name: str
    entry_point: importlib_metadata.EntryPoint
    distribution: str | None
    version: str | None
    disabled: bool
    value: object = None
    error: str | None = None


def candidates() -> list[Candidate]:
    """The entry points by name. Those that share a name get their distribution's before it."""
    entry_points = importlib_metadata.entry_points(group="shardplug")
    uses = Counter(entry_point.name for entry_point in entry_points)
    disabled = settings.disabled()
    found = []
    for entry_point in entry_points:
        metadata = entry_point.dist.metadata if entry_point.dist else None
        distribution, version = (metadata and metadata.get(key) for key in ("Name", "Version"))
        name = entry_point.name
        if uses[name] > 1 and distribution != "shardplug":
            name = f"{distribution}:{name}"
        is_off = not disabled.isdisjoint((name, entry_point.name))
        found.append(Candidate(name, entry_point, distribution or None, version or None, is_off))
    return sorted(found, key=lambda candidate: candidate.name)
