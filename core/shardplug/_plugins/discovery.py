"""Lists the installed plugins without importing them."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardplug import settings

if TYPE_CHECKING:
    from importlib_metadata import EntryPoint


@dataclass(eq=False)
class Candidate:
    """An entry point, and what became of it."""

    name: str
    entry_point: "EntryPoint"
    distribution: str | None
    version: str | None
    disabled: bool
    value: object = None  # the plugin, once it has loaded
    error: str | None = None  # or why it has not


def candidates() -> list[Candidate]:
    """The entry points by name. Those that share a name get their distribution's before it."""
    from importlib_metadata import entry_points  # here, to keep the first public name cheap

    installed = entry_points(group="shardplug")
    uses = Counter(entry_point.name for entry_point in installed)
    disabled = settings.disabled()
    found = []
    for entry_point in installed:
        metadata = entry_point.dist.metadata if entry_point.dist else None
        distribution, version = (
            metadata[key] if metadata and key in metadata else None for key in ("Name", "Version")
        )
        name = entry_point.name
        if uses[name] > 1 and distribution != "shardplug":
            name = f"{distribution}:{name}"
        is_off = not disabled.isdisjoint((name, entry_point.name))
        found.append(Candidate(name, entry_point, distribution, version, is_off))
    return sorted(found, key=lambda candidate: candidate.name)
