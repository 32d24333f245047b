"""Who serves what, given a set of plugins. Nothing here depends on the order they loaded in."""

import difflib
import hashlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, NoReturn

from shardplug._layout.specs import ShardingSpec
from shardplug._plan import Sharder
from shardplug._plugins.plugin import Op, Plugin
from shardplug._plugins.spellings import Call, in_function_form, op_name, qualified_name
from shardplug.errors import PluginConflictError


@dataclass(frozen=True, slots=True)
class Implementation:
    """One way to run an op: `call(types, args, kwargs, process_group)`."""

    spec: type[ShardingSpec] | None
    plugin: str
    priority: int
    call: Call


class Entry(NamedTuple):
    """An op, and the plugin that it counts for."""

    plugin: Plugin
    op: Op

    @property
    def slot(self) -> tuple[int, type[ShardingSpec] | None]:
        """Two entries for one op conflict if this is the same."""
        return self.op.mark.priority, self.op.mark.spec

    def order(self) -> tuple[Any, ...]:
        """The key to sort by: the highest priority first, then the narrowest spec."""
        priority, spec = self.slot
        narrowness = (-len(spec.__mro__), qualified_name(spec)) if spec else (0, "")
        return -priority, *narrowness, self.plugin.name


class SharderEntry(NamedTuple):
    """A sharder, and the plugin that it counts for."""

    plugin: Plugin
    sharder: type[Sharder]


class Table:
    """The ops, sharders and fallback of these plugins. It never changes."""

    def __init__(self, plugins: Iterable[Plugin]) -> None:
        self.plugins = sorted(plugins, key=lambda plugin: (plugin.bundled, plugin.name))
        self.entries = _owned(self.plugins)
        self._by_spelling: dict[Any, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            for spelling in entry.op.spellings:
                self._by_spelling[spelling].append(entry)
        offered: dict[type[Sharder], SharderEntry] = {}
        for plugin in self.plugins:
            for sharder in plugin.sharders:
                offered.setdefault(sharder, SharderEntry(plugin, sharder))
        self.sharders = sorted(
            offered.values(), key=lambda e: (-e.sharder.priority, e.sharder.name)
        )

    def entries_for(self, func: Any) -> list[Entry]:
        """The entries for one spelling, in the order to try them."""
        return sorted(self._by_spelling.get(func, ()), key=Entry.order)

    def implementations(self, func: Any) -> tuple[Implementation, ...]:
        """What to try for one spelling. Entries that conflict become one that raises."""
        found = []
        for (priority, spec), tied in groupby(self.entries_for(func), lambda entry: entry.slot):
            entries = list(tied)
            names = list(dict.fromkeys(entry.plugin.name for entry in entries))
            call = in_function_form(func, entries[0].op.call)
            if len(names) > 1:
                what = op_name(func) + (f" for {spec.__name__}" if spec else "")
                call = _conflict(names, f"implement {what} at priority {priority}", _BY_PRIORITY)
            found.append(Implementation(spec, ", ".join(names), priority, call))
        return tuple(found)

    def sharder(self, name: str) -> type[Sharder]:
        """The sharder with this name and the highest priority."""
        named = [entry for entry in self.sharders if entry.sharder.name == name]
        if not named:
            nearest = difflib.get_close_matches(name, [e.sharder.name for e in self.sharders], 1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "See `shardplug list-sharders`."
            raise ValueError(f"no plugin has a sharder named {name!r}. {hint}")
        best = named[0].sharder
        tied = [entry.plugin.name for entry in named if entry.sharder.priority == best.priority]
        if len(tied) > 1:
            _conflict(tied, f"have a sharder {name!r} at priority {best.priority}", _BY_PRIORITY)()
        return best

    @cached_property
    def fallback(self) -> Callable[..., Any] | None:
        """A third party's fallback, or else the bundled one."""
        offers = [plugin for plugin in self.plugins if plugin.fallback is not None]
        best = [plugin for plugin in offers if plugin.bundled == offers[0].bundled]
        if len(best) > 1:
            return _conflict([plugin.name for plugin in best], "offer a fallback", "Uninstall one")
        return best[0].fallback if best else None

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """A digest of what each plugin offers, by name."""
        facts = {p.name: [f"version {p.version}", *p.hooks] for p in self.plugins}
        for entry in self.entries:
            priority, spec = entry.slot
            facts[entry.plugin.name].append(f"{entry.op.name} {spec and spec.__name__} {priority}")
        for plugin in self.plugins:
            facts[plugin.name] += [f"sharder {s.name} {s.priority}" for s in plugin.sharders]
            facts[plugin.name].append(f"fallback {plugin.fallback is not None}")
        return {
            name: hashlib.blake2b("\n".join(sorted(lines)).encode(), digest_size=6).hexdigest()
            for name, lines in sorted(facts.items())
        }


_BY_PRIORITY = "Give one a higher priority"


def _conflict(names: Sequence[str], claim: str, remedy: str) -> Callable[..., NoReturn]:
    """A function that raises the error for plugins that all make the same claim."""

    def refuse(*_: Any) -> NoReturn:
        raise PluginConflictError(
            f"the plugins {' and '.join(map(repr, names))} each {claim}. {remedy}, or turn one off "
            f"with SHARDPLUG_DISABLE={names[-1]} or unregister_plugin"
        )

    return refuse


def _owned(plugins: Sequence[Plugin]) -> list[Entry]:
    """Each op once. One that several plugins hold counts for the nearest to where it was marked."""
    holders: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
    for plugin in plugins:
        for op in plugin.ops:
            function = op.function
            # Each look-up of a method makes a new object, but they compare equal.
            identity = function if inspect.ismethod(function) else id(function)
            holders[op.mark, identity].append(Entry(plugin, op))
    return [held[0] if len(held) == 1 else max(held, key=_nearness) for held in holders.values()]


def _nearness(entry: Entry) -> tuple[bool, bool, int]:
    """Was the op marked inside the plugin's module? In its package? The deepest module wins."""
    value, origin = entry.plugin.value, entry.op.mark.module
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    inside = f"{origin}.".startswith(f"{home}.")
    return inside, origin.partition(".")[0] == home.partition(".")[0], len(home) if inside else 0
