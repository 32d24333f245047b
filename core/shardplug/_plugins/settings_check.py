"""Finds the SHARDPLUG_ variables that are misspelt, or that name nothing."""

import difflib
import os
from collections.abc import Callable, Iterator

from shardplug import settings
from shardplug._plugins import discovery
from shardplug._plugins.registry import op_table

_SETTINGS: dict[str, Callable[[], object]] = {
    "CHECK": settings.check,
    "DISABLE": settings.disabled,
    "FALLBACK": settings.fallback,
    "GATHER_LIMIT": settings.gather_limit,
    "TIMEOUT": settings.timeout,
}


def _installed() -> list[str]:
    return sorted(name for name, plugin in op_table().plugins.items() if plugin.entry_point)


def unknown_disabled() -> list[str]:
    """The names in SHARDPLUG_DISABLE that turn nothing off."""
    # A name that two distributions share has the distribution's before it, and either form counts.
    known = {form for name in _installed() for form in (name, name.partition(":")[2] or name)}
    return sorted(discovery.disabled_names() - discovery.disabling(*known))


def setting_faults() -> Iterator[str]:
    """Each SHARDPLUG_ variable that will not do what was meant, and why."""
    for name in unknown_disabled():
        known = ", ".join(_installed())
        yield f"SHARDPLUG_DISABLE names {name!r}, which is not installed. The plugins are {known}"
    for read in _SETTINGS.values():
        try:
            read()
        except ValueError as error:  # otherwise it would show only when the value is needed
            yield str(error)
    for name in os.environ:
        start, _, rest = name.upper().partition("_")
        if start == "SHARDPLUG" and name.removeprefix("SHARDPLUG_") not in _SETTINGS:
            # A name that is like none of ours may be a plugin's own.
            for meant in difflib.get_close_matches(rest, _SETTINGS, 1):
                yield f"{name} has no effect. Did you mean SHARDPLUG_{meant}?"
