"""Finds the SHARDPLUG_ variables that are misspelt, or that name nothing."""

import difflib
import os
from collections.abc import Callable, Iterator

from shardplug import settings
from shardplug._plugins.registry import op_table

_SETTINGS: dict[str, Callable[[], object]] = {
    "CHECK": settings.check,
    "DISABLE": settings.disabled,
    "FALLBACK": settings.fallback,
    "FLOAT32_SUMS": settings.float32_sums,
    "GATHER_LIMIT": settings.gather_limit,
    "TIMEOUT": settings.timeout,
}


def setting_faults() -> Iterator[str]:
    """A message for each SHARDPLUG_ variable that will not do what was meant."""
    installed = sorted(name for name, plugin in op_table().plugins.items() if plugin.entry_point)
    for name in settings.unknown_disabled(installed):
        known = ", ".join(installed)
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
