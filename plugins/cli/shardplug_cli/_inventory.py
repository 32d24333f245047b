"""The registry's contents as rows of plain data, for the commands to show."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from shardplug._plugins.registry import registry
from shardplug._plugins.settings_check import setting_faults as setting_faults
from shardplug._plugins.settings_check import unknown_disabled as unknown_disabled
from shardplug._plugins.spellings import op_name
from shardplug._plugins.table import Entry

Row = dict[str, Any]


def ops() -> list[Row]:
    """A row for each implementation: by op, and then in the order they are tried."""
    table = registry.table()
    rows = []
    for entry in sorted(table.entries, key=lambda entry: (entry.op.name, entry.order())):
        priority, spec = entry.slot
        rivals = table.entries_for(entry.op.spellings[0])
        later = [other for other in rivals[rivals.index(entry) :] if other.slot != entry.slot]
        tied = [other for other in rivals if other.slot == entry.slot]
        rows.append(
            {
                "op": entry.op.name,
                "plugin": entry.plugin.name,
                "distribution": entry.plugin.distribution,
                "spec": spec and spec.__name__,
                "priority": priority,
                "overrides": _others(entry, [other for other in later if _overlap(entry, other)]),
                "conflicts": _others(entry, tied),
                "spellings": list(dict.fromkeys(map(op_name, entry.op.spellings))),
                "source": entry.op.mark.where,
            }
        )
    return rows


def sharders() -> list[Row]:
    """A row for each sharder, by name."""
    entries = sorted(registry.table().sharders, key=lambda entry: entry.sharder.name)
    return [
        {
            "name": entry.sharder.name,
            "plugin": entry.plugin.name,
            "distribution": entry.plugin.distribution,
            "priority": entry.sharder.priority,
            "modules": [getattr(kind, "__name__", kind) for kind in entry.sharder.module_types],
            "conflicts": [
                other.plugin.name
                for other in entries
                if other is not entry
                and (other.sharder.name, other.sharder.priority)
                == (entry.sharder.name, entry.sharder.priority)
            ],
            "summary": inspect.cleandoc(entry.sharder.__doc__ or "").partition("\n")[0],
        }
        for entry in entries
    ]


def plugins(with_notes: bool = False) -> list[Row]:
    """A row for each entry point, loaded or not, and for each plugin registered by hand."""
    table = registry.table()
    loaded = {plugin.name: plugin for plugin in table.plugins}
    installed = {candidate.name: candidate for candidate in registry.candidates()}
    counts = Counter(entry.plugin.name for entry in table.entries)
    notes = registry.hooks("shardplug_status") if with_notes else {}
    rows = []
    for name in sorted(loaded | installed):
        plugin, candidate = loaded.get(name), installed.get(name)
        origin = plugin or installed[name]
        error = candidate.error if candidate and not plugin else None
        rows.append(
            {
                "plugin": name,
                "distribution": origin.distribution,
                "version": origin.version,
                "entry_point": candidate and candidate.entry_point.value,
                "state": "loaded" if plugin else "failed" if error else "disabled",
                "ops": counts[name],
                "sharders": len(plugin.sharders) if plugin else 0,
                "hooks": sorted(plugin.hooks) if plugin else [],
                "error": error,
                "note": _note(notes[name]) if name in notes else None,
            }
        )
    return rows


def _note(hook: Callable[[], object]) -> str | None:
    try:
        note = hook()
    except Exception as error:
        return f"its shardplug_status raised {error!r}"
    return None if note is None else str(note)


def _overlap(first: Entry, second: Entry) -> bool:
    """Whether one tensor's spec can suit both."""
    one, other = first.op.mark.spec, second.op.mark.spec
    return one is None or other is None or issubclass(one, other) or issubclass(other, one)


def _others(entry: Entry, entries: list[Entry]) -> list[str]:
    """The names of these entries' plugins, without that of `entry`."""
    return list(dict.fromkeys(e.plugin.name for e in entries if e.plugin is not entry.plugin))
