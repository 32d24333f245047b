"""The process's plugins: the installed ones, found on first use, and those registered by hand."""

import inspect
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from shardplug import settings
from shardplug._plugins import discovery
from shardplug._plugins.manager import Manager
from shardplug._plugins.marker import marks_of
from shardplug._plugins.reader import Reader
from shardplug._plugins.table import OpTable, Plugin
from shardplug.errors import PluginError, PluginWarning


class Registry:
    """Loads, adds and removes plugins, and makes a new table after each change."""

    def __init__(self) -> None:
        self._manager = Manager()
        self._lock = threading.RLock()
        self._installed: dict[str, Plugin] = {}  # the entry points, without their contents
        self._waiting: dict[str, Any] | None = None  # those yet to load, once they are listed
        self._discovering = False
        self._loaded: dict[str, Plugin] = {}
        self._table: OpTable | None = None
        self._callbacks: list[Callable[[], object]] = []

    def table(self) -> OpTable:
        with self._lock:
            self._discover()
            if self._table is None:
                plugins = (self._installed | self._loaded).values()
                ordered = sorted(plugins, key=lambda plugin: (plugin.bundled, plugin.name))
                self._table = OpTable(MappingProxyType({p.name: p for p in ordered}))
            return self._table

    def on_change(self, callback: Callable[[], object]) -> None:
        """Call `callback` whenever a plugin comes or goes."""
        self._callbacks.append(callback)

    def register(self, plugin: object, name: str | None = None) -> str:
        if plugin is None or isinstance(plugin, str | list | tuple | dict):
            raise TypeError(f"a plugin is a module or an object with attributes, not {plugin!r}")
        if inspect.isfunction(plugin) and not marks_of(plugin):
            raise TypeError(f"cannot register {plugin.__name__}: mark it with sharded_op first")
        if not (name is None or (isinstance(name, str) and name)):
            raise TypeError(f"a plugin's name is a string that is not empty, not {name!r}")
        with self._lock:
            self._discover()
            known = self._manager.get_name(plugin)
            if known is not None and name not in (None, known):
                raise ValueError(f"cannot register a plugin as {name!r}: it is already {known!r}")
            if known is not None:
                return known
            origin = self._origin_of(plugin)
            name = name or (origin.name if origin else self._manager.get_canonical_name(plugin))
            return self._add(plugin, name, origin)

    def unregister(self, plugin: object) -> None:
        with self._lock:
            self._discover()
            name = plugin if isinstance(plugin, str) else self._manager.get_name(plugin)
            if name is None or name not in self._loaded:
                known = ", ".join(sorted(self._loaded)) or "none"
                raise ValueError(f"cannot unregister {plugin!r}: the plugins are {known}")
            self._remove(name)

    def _add(self, value: object, name: str, origin: Plugin | None) -> str:
        if name in self._loaded:
            raise ValueError(
                f"cannot register a second plugin named {name!r}: choose another name, "
                f"or call unregister_plugin({name!r}) first"
            )
        plugin = Reader(name, value).read(self._manager.parse_hookimpl_opts)
        self._manager.register(value, name)
        if origin is not None:
            plugin = replace(plugin, distribution=origin.distribution, version=origin.version)
        entry_point = self._installed.get(name, plugin).entry_point
        self._loaded[name] = replace(plugin, entry_point=entry_point)
        self._changed()
        return name

    def _remove(self, name: str) -> None:
        self._manager.unregister(name=name)
        del self._loaded[name]
        self._changed()

    def _origin_of(self, value: object) -> Plugin | None:
        """The installed plugin whose entry point gave this object, if any."""
        return next((each for each in self._installed.values() if each.value is value), None)

    def _changed(self) -> None:
        self._table = None
        for callback in self._callbacks:
            callback()

    def _discover(self) -> None:
        """Load the installed plugins. One that is still being imported waits for a later call."""
        if self._waiting is None:
            self._installed = {plugin.name: plugin for plugin in discovery.candidates()}
            self._waiting = {
                name: plugin.entry_point
                for name, plugin in self._installed.items()
                if not settings.is_disabled(name)
            }
        if self._discovering or not self._waiting:
            return
        self._discovering = True
        ready = [name for name, entry in self._waiting.items() if not _is_importing(entry.module)]
        try:
            for name in ready:
                self._installed[name] = self._load(self._installed[name], self._waiting[name])
                del self._waiting[name]
                self._table = None  # the table lists failures too
        finally:
            self._discovering = False
        # The warnings come last, because a filter may turn one into an exception.
        for name in ready:
            if (error := self._installed[name].error) is not None:
                warnings.warn(f"skipped the plugin {name!r}: {error}", PluginWarning, stacklevel=2)

    def _load(self, plugin: Plugin, entry_point: Any) -> Plugin:
        """Import and register an installed plugin. Returns it with its value, or with its error."""
        try:
            if (value := entry_point.load()) is None:
                raise TypeError(f"{entry_point.value} is None")
            if twin := self._origin_of(value):
                raise ValueError(f"it is the same object as the plugin {twin.name!r}")
            if name := self._manager.get_name(value):  # it registered itself as it was imported
                self._remove(name)
            self._add(value, plugin.name, plugin)
        except (Exception, SystemExit) as error:
            return replace(plugin, state="failed", error=_summary(error))
        return replace(plugin, value=value)


def _is_importing(module: str) -> bool:
    """Whether the module or its package is only half run, so that some ops do not exist yet."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    package = module.rpartition(".")[0]
    return getattr(spec, "_initializing", False) or bool(package and _is_importing(package))


def _summary(error: BaseException) -> str:
    """Why a plugin did not load, with the line that raised unless validation refused it."""
    if isinstance(error, PluginError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if "importlib" not in frame.filename]
    where = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"


registry = Registry()


def op_table() -> OpTable:
    """The read-only table of plugins and of what they serve. The first call loads the plugins.

    It is the same object until a plugin is registered or unregistered.
    """
    return registry.table()


def register_plugin(plugin: object, name: str | None = None) -> str:
    """Add a module, an object or one marked function as a plugin, and return its name.

    Raises `PluginError`, and changes nothing, if any part of it is invalid. One that is already
    registered stays as it is. Every rank must register the same plugins.
    """
    return registry.register(plugin, name)


def unregister_plugin(plugin: object) -> None:
    """Remove a plugin, installed or registered by hand. Pass the plugin or its name."""
    registry.unregister(plugin)
