"""The op table: which plugin serves what. The order in which plugins loaded has no say in it."""

import argparse
import difflib
import hashlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from shardplug._layout.specs import ShardingSpec
from shardplug._plan import Sharder
from shardplug._plugins.spellings import op_name, qualified_name
from shardplug.errors import PluginConflictError

if TYPE_CHECKING:
    from importlib_metadata import EntryPoint

_NOTHING: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, eq=False, slots=True)
class Implementation:
    """One way to run an op, from one use of `sharded_op`."""

    spec: type[ShardingSpec] | None
    """If given, it is tried only on calls in which some tensor has a spec of this class."""
    plugin: str
    priority: int
    call: Callable[..., Any]
    """Takes `(types, args, kwargs, process_group)`, with the arguments of the first spelling."""
    name: str = ""
    """The op's name, as `op_name` gives it."""
    spellings: tuple[Any, ...] = ()
    """The torch callables that it serves, such as `torch.add` and `Tensor.__add__`."""
    function: Any = None
    """The function that `sharded_op` marked."""
    module: str = ""
    """The name of the module that marked it."""
    source: str = ""
    """The file and line that marked it."""
    mesh: bool = False
    """Whether it takes operands that have several axes."""

    @property
    def dims(self) -> Callable[..., Any] | Literal["alike", "moves", "composite"] | None:
        """Which of the op's dims go together, for planning: the function's attribute `dims`.

        Rules set it. It is a `describe` as `rules.labelled` takes, or says that the result is cut
        as the first argument is, or only rearranges that argument's elements, or is made by other
        ops that `call` runs. With None, a plan keeps the op's operands whole.
        """
        return getattr(self.function, "dims", None)


@dataclass(frozen=True, eq=False)
class Plugin:
    """An installed or registered plugin. One that is not loaded offers nothing."""

    name: str
    state: Literal["loaded", "failed", "disabled"] = "loaded"
    distribution: str | None = None
    version: str | None = None
    entry_point: "EntryPoint | None" = None
    error: str | None = None
    """Why it failed to load."""
    value: object = None
    """The module or object itself, if it has been loaded."""
    implementations: tuple[Implementation, ...] = ()
    """All that it holds, including any that it imported from another plugin."""
    sharders: tuple[type[Sharder], ...] = ()
    fallback: Callable[..., Any] | None = None
    hooks: Mapping[str, Callable[..., Any]] = field(default_factory=lambda: _NOTHING)
    commands: Mapping[str, argparse.ArgumentParser] = field(default_factory=lambda: _NOTHING)

    @property
    def bundled(self) -> bool:
        """Whether it ships in shardplug's own wheel."""
        return self.distribution == "shardplug"


@dataclass(frozen=True, eq=False, repr=False)
class OpTable:
    """A read-only snapshot of the plugins, and of the ops, sharders and hooks that they offer."""

    plugins: Mapping[str, Plugin]
    """Every plugin by name, even if it failed or is disabled. The bundled ones come last."""

    @cached_property
    def all_implementations(self) -> tuple[Implementation, ...]:
        """Every implementation once: by the op's name, and then in the order they are tried."""
        # A plugin that imports another's function holds it too, but that is no conflict.
        holders: dict[tuple[Any, ...], list[Implementation]] = defaultdict(list)
        for plugin in self.plugins.values():
            for each in plugin.implementations:
                # Each look-up of a method makes a new object, but they compare equal.
                function = each.function if inspect.ismethod(each.function) else id(each.function)
                holders[function, each.spellings[0], each.spec, each.priority].append(each)
        owned = (max(held, key=self._claim) for held in holders.values())
        return tuple(sorted(owned, key=lambda each: (each.name, _precedence(each))))

    def implementations(self, func: Any) -> tuple[Implementation, ...]:
        """What dispatch tries for a torch callable, in order. A tie becomes one that raises."""
        found = []
        candidates = sorted(self._by_spelling.get(func, ()), key=_precedence)
        for (priority, spec), group in groupby(candidates, lambda c: (c.priority, c.spec)):
            tied = list(group)
            names = list(dict.fromkeys(each.plugin for each in tied))
            if len(names) == 1:
                found.append(tied[0])
            else:
                what = op_name(func) + (f" for {spec.__name__}" if spec else "")
                call = _conflict(names, f"implement {what} at priority {priority}")
                found.append(replace(tied[0], plugin=", ".join(names), call=call, mesh=True))
        return tuple(found)

    @cached_property
    def sharders(self) -> Mapping[type[Sharder], str]:
        """Each sharder class, with its plugin's name: by priority, and then by name."""
        owners: dict[type[Sharder], str] = {}
        for plugin in self.plugins.values():
            for kind in plugin.sharders:
                owners.setdefault(kind, plugin.name)
        ordered = sorted(owners, key=lambda kind: (-kind.priority, kind.name))
        return MappingProxyType({kind: owners[kind] for kind in ordered})

    def sharder(self, name: str) -> type[Sharder]:
        """The sharder class with this name and the highest priority."""
        named = [kind for kind in self.sharders if kind.name == name]
        if not named:
            nearest = difflib.get_close_matches(name, [kind.name for kind in self.sharders], 1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "See `shardplug list-sharders`."
            raise ValueError(f"no plugin has a sharder named {name!r}. {hint}")
        best = named[0]
        tied = [self.sharders[kind] for kind in named if kind.priority == best.priority]
        if len(tied) > 1:
            _conflict(tied, f"have a sharder {name!r} at priority {best.priority}")()
        return best

    def hooks(self, name: str) -> dict[str, Callable[..., Any]]:
        """Each plugin's function for the hook `name`, by plugin name, with the bundled last."""
        return {p.name: p.hooks[name] for p in self.plugins.values() if name in p.hooks}

    @cached_property
    def fallback(self) -> Callable[..., Any] | None:
        """What serves an op that nothing implements. A third party's comes before the bundled."""
        offers = [plugin for plugin in self.plugins.values() if plugin.fallback is not None]
        best = [plugin for plugin in offers if plugin.bundled == offers[0].bundled]
        if len(best) > 1:
            return _conflict([plugin.name for plugin in best], "offer a fallback", "Uninstall one")
        return best[0].fallback if best else None

    @cached_property
    def fingerprint(self) -> Mapping[str, str]:
        """A digest of what each loaded plugin offers, by name, for ranks to compare."""
        facts = {
            plugin.name: [
                f"version {plugin.version}",
                f"fallback {plugin.fallback is not None}",
                *(f"sharder {kind.name} {kind.priority}" for kind in plugin.sharders),
                *plugin.hooks,
            ]
            for plugin in self.plugins.values()
            if plugin.state == "loaded"
        }
        for each in self.all_implementations:
            spec = each.spec and each.spec.__name__
            facts[each.plugin].append(f"{each.name} {spec} {each.priority} {each.mesh}")
        return MappingProxyType({name: _digest(facts[name]) for name in sorted(facts)})

    @cached_property
    def _by_spelling(self) -> dict[Any, list[Implementation]]:
        index = defaultdict(list)
        for each in self.all_implementations:
            for spelling in each.spellings:
                index[spelling].append(each)
        return index

    def _claim(self, held: Implementation) -> tuple[bool, bool, int]:
        """How strong a claim a plugin has to a function that other plugins hold too.

        The strongest is that it was marked inside the plugin's module, and the deepest such module
        wins. The next is that it was marked in the same top-level package.
        """
        value = self.plugins[held.plugin].value
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        inside = f"{held.module}.".startswith(f"{home}.")
        same_package = held.module.partition(".")[0] == home.partition(".")[0]
        return inside, same_package, len(home) if inside else 0


def _precedence(each: Implementation) -> tuple[Any, ...]:
    """The key to sort by: the highest priority first, and then the narrowest spec."""
    narrowness = (-len(each.spec.__mro__), qualified_name(each.spec)) if each.spec else (0, "")
    return -each.priority, *narrowness, each.plugin


def _digest(facts: list[str]) -> str:
    return hashlib.blake2b("\n".join(sorted(facts)).encode(), digest_size=6).hexdigest()


def _conflict(
    names: Sequence[str], claim: str, remedy: str = "Give one a higher priority"
) -> Callable[..., NoReturn]:
    """A function that raises the error for plugins that all make the same claim."""

    def refuse(*_: Any) -> NoReturn:
        raise PluginConflictError(
            f"the plugins {' and '.join(map(repr, names))} each {claim}. {remedy}, or turn one off "
            f"with SHARDPLUG_DISABLE={names[-1]} or unregister_plugin"
        )

    return refuse
