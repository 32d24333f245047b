"""The op table as rows of plain data, for the commands to show."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from shardplug import Implementation, op_name, op_table
from shardplug._plugins.settings_check import setting_faults as setting_faults
from shardplug._plugins.settings_check import unknown_disabled as unknown_disabled

Row = dict[str, Any]


def ops() -> list[Row]:
    """A row for each implementation: by op, and then in the order they are tried."""
    every = op_table().all_implementations
    by_op = defaultdict(list)
    for each in every:
        by_op[each.spellings[0]].append(each)
    rows = []
    for each in every:
        rivals = by_op[each.spellings[0]]
        tied = [r for r in rivals if (r.priority, r.spec) == (each.priority, each.spec)]
        later = [r for r in rivals[rivals.index(each) :] if r not in tied and _overlap(each, r)]
        rows.append(
            {
                "op": each.name,
                "plugin": each.plugin,
                "distribution": op_table().plugins[each.plugin].distribution,
                "spec": each.spec and each.spec.__name__,
                "priority": each.priority,
                "overrides": _other_plugins(each, later),
                "conflicts": _other_plugins(each, tied),
                "spellings": list(dict.fromkeys(map(op_name, each.spellings))),
                "source": each.source,
            }
        )
    return rows


def sharders() -> list[Row]:
    """A row for each sharder, by name."""
    table = op_table()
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


def plugins(with_notes: bool = False) -> list[Row]:
    """A row for each entry point, loaded or not, and for each plugin registered by hand."""
    table = op_table()
    counts = Counter(each.plugin for each in table.all_implementations)
    notes = table.hooks("shardplug_status") if with_notes else {}
    return [
        {
            "plugin": name,
            "distribution": plugin.distribution,
            "version": plugin.version,
            "entry_point": plugin.entry_point,
            "state": plugin.state,
            "ops": counts[name],
            "sharders": len(plugin.sharders),
            "hooks": sorted(plugin.hooks),
            "error": plugin.error,
            "note": _note(notes[name]) if name in notes else None,
        }
        for name, plugin in sorted(table.plugins.items())
    ]


def _note(hook: Callable[[], object]) -> str | None:
    try:
        note = hook()
    except Exception as error:
        return f"its shardplug_status raised {error!r}"
    return None if note is None else str(note)


def _overlap(first: Implementation, second: Implementation) -> bool:
    """Whether one tensor's spec can suit both."""
    one, other = first.spec, second.spec
    return one is None or other is None or issubclass(one, other) or issubclass(other, one)


def _other_plugins(own: Implementation, rivals: list[Implementation]) -> list[str]:
    return list(dict.fromkeys(rival.plugin for rival in rivals if rival.plugin != own.plugin))
