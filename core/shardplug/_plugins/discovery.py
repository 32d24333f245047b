"""Lists the installed plugins without importing them."""

import re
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


def disabled_names() -> set[str]:
    """The names in SHARDPLUG_DISABLE, which spaces and semicolons also separate."""
    return {name for text in settings.disabled() for name in re.findall(r"[^\s;'\"\[\]]+", text)}


def disabling(*names: str) -> set[str]:
    """The names in SHARDPLUG_DISABLE that turn off the plugin that has these names.

    As with pip, case and the choice of `-` or `_` do not matter. `shardplug-` may come first.
    """

    def plain(name: str) -> str:
        return name.casefold().replace("_", "-").removeprefix("shardplug-")

    return {name for name in disabled_names() if plain(name) in map(plain, names)}


def candidates() -> list[Candidate]:
    """The entry points by name. Those that share a name get their distribution's before it."""
    from importlib_metadata import entry_points  # here, to keep the first public name cheap

    installed = entry_points(group="shardplug")
    uses = Counter(entry_point.name for entry_point in installed)
    found = []
    for entry_point in installed:
        metadata = entry_point.dist.metadata if entry_point.dist else None
        distribution, version = (
            metadata[key] if metadata and key in metadata else None for key in ("Name", "Version")
        )
        name = entry_point.name
        if uses[name] > 1 and distribution != "shardplug":
            name = f"{distribution}:{name}"
        is_off = bool(disabling(name, entry_point.name))
        found.append(Candidate(name, entry_point, distribution, version, is_off))
    return sorted(found, key=lambda candidate: candidate.name)
