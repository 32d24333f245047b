"""Lists the installed plugins without importing them."""

from collections import Counter

from shardplug._plugins.table import Plugin


def candidates() -> list[Plugin]:
    """A Plugin for each entry point, by name. None of them is loaded yet."""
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
        found.append(Plugin(name, "disabled", distribution, version, entry_point))
    return sorted(found, key=lambda plugin: plugin.name)
