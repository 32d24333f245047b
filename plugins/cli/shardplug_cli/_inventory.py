"""The op table as rows of plain data, for the commands to show."""

import contextlib
import inspect
import sys
import warnings
from collections import Counter, defaultdict
from typing import Any

import shardplug  # not its names, as each of those would import torch
from shardplug.errors import PluginWarning

Row = dict[str, Any]


def load_plugins() -> "shardplug.OpTable":
    """Load the plugins, and keep what they print meanwhile out of the command's output."""
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)  # the commands report failures themselves
        return shardplug.op_table()


def ops() -> list[Row]:
    """A row for each implementation: by op, and then in the order they are tried."""
    table, by_op, rows = shardplug.op_table(), defaultdict(list), []
    for each in table.all_implementations:
        by_op[each.spellings[0]].append(each)
    for each in table.all_implementations:
        same_op = by_op[each.spellings[0]]
        later = [r for r in same_op[same_op.index(each) :] if r.plugin != each.plugin]
        tied = [r for r in same_op if (r.priority, r.spec) == (each.priority, each.spec)]
        overridden = [r.plugin for r in later if r not in tied and _overlap(each.spec, r.spec)]
        rows.append(
            {
                "op": each.name,
                "plugin": each.plugin,
                "distribution": table.plugins[each.plugin].distribution,
                "spec": each.spec and each.spec.__name__,
                "priority": each.priority,
                "mesh": each.mesh,
                "overrides": list(dict.fromkeys(overridden)),
                "conflicts": [r.plugin for r in tied if r is not each],
                "spellings": list(dict.fromkeys(map(shardplug.op_name, each.spellings))),
                "source": each.source,
            }
        )
    return rows


def sharders() -> list[Row]:
    """A row for each sharder, by name."""
    table = shardplug.op_table()
    return [
        {
            "name": kind.name,
            "plugin": plugin,
            "distribution": table.plugins[plugin].distribution,
            "priority": kind.priority,
            "modules": [getattr(module, "__name__", module) for module in kind.module_types],
            "conflicts": [
                rival
                for other, rival in table.sharders.items()
                if other is not kind and (other.name, other.priority) == (kind.name, kind.priority)
            ],
            "summary": inspect.cleandoc(kind.__doc__ or "").partition("\n")[0],
        }
        for kind, plugin in sorted(table.sharders.items(), key=lambda item: item[0].name)
    ]


def plugins() -> list[Row]:
    """A row for each entry point, loaded or not, and for each plugin registered by hand."""
    table = shardplug.op_table()
    counts = Counter(each.plugin for each in table.all_implementations)
    return [
        {
            "plugin": name,
            "distribution": plugin.distribution,
            "version": plugin.version,
            "entry_point": plugin.entry_point and plugin.entry_point.value,
            "state": plugin.state,
            "ops": counts[name],
            "sharders": len(plugin.sharders),
            "hooks": sorted(plugin.hooks),
            "error": plugin.error,
            "note": _note(plugin),
        }
        for name, plugin in sorted(table.plugins.items())
    ]


def disable_warnings() -> list[str]:
    """A warning for each name in SHARDPLUG_DISABLE that turns nothing off."""
    installed = [name for name, p in shardplug.op_table().plugins.items() if p.entry_point]
    unknown = shardplug.settings.unknown_disabled(installed)
    return [f"SHARDPLUG_DISABLE names {name!r}, which is not installed" for name in unknown]


def _note(plugin: "shardplug.Plugin") -> str | None:
    try:
        note = plugin.hooks.get("shardplug_status", lambda: None)()
    except Exception as error:
        return f"its shardplug_status raised {error!r}"
    return None if note is None else str(note)


def _overlap(one: type | None, other: type | None) -> bool:
    """Whether one tensor could suit both of these classes of spec."""
    return one is None or other is None or issubclass(one, other) or issubclass(other, one)
