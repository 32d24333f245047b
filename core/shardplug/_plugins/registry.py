"""The process's plugins: the installed ones, found on first use, and those registered by hand."""

import inspect
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from shardplug._collectives.group import Group
from shardplug._collectives.transport import Transport
from shardplug._plan import Sharder
from shardplug._plugins import discovery
from shardplug._plugins.discovery import Candidate
from shardplug._plugins.manager import Manager
from shardplug._plugins.marker import marks_of
from shardplug._plugins.table import Implementation, Table
from shardplug.errors import PluginError, PluginWarning

Interceptor = Callable[[Any, tuple[Implementation, ...]], tuple[Implementation, ...]]


class Registry:
    """Loads, adds and removes plugins, and answers from the table of those that it has."""

    def __init__(self) -> None:
        self._manager = Manager()
        self._lock = threading.RLock()
        self._candidates: list[Candidate] | None = None
        self._waiting: list[Candidate] = []  # those that are yet to be loaded
        self._discovering = False
        self._table: Table | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._interceptors: list[Interceptor] = []

    def table(self) -> Table:
        """Who serves what. A change of plugins makes a new table."""
        with self._lock:
            self._discover()
            if self._table is None:
                self._table = Table(self._manager.contents().values())
            return self._table

    def candidates(self) -> list[Candidate]:
        """Every entry point, also those that failed or are disabled."""
        self.table()
        return list(self._candidates or ())

    def implementations(self, func: Any) -> tuple[Implementation, ...]:
        """The implementations of one spelling of an op, in the order to try them."""
        found = self.table().implementations(func)
        for interceptor in self._interceptors:
            found = interceptor(func, found)
        return found

    @contextmanager
    def intercepting(self, interceptor: Interceptor) -> Iterator[None]:
        """For a while, let `interceptor(func, implementations)` say what dispatch is to try."""
        self._interceptors.append(interceptor)
        self._notify()
        try:
            yield
        finally:
            self._interceptors.remove(interceptor)
            self._notify()

    def fallback(self) -> Callable[..., Any] | None:
        return self.table().fallback

    def transports(self) -> list[Callable[[Group], Transport | None]]:
        """Each plugin's `shardplug_transport`, by plugin name with the bundled ones last."""
        return list(self.hooks("shardplug_transport").values())

    def sharders(self, module: nn.Module | None = None) -> list[type[Sharder]]:
        """The sharders, or those that accept `module`, by priority and then name."""
        offered = [entry.sharder for entry in self.table().sharders]
        return [sharder for sharder in offered if module is None or sharder.accepts(module)]

    def sharder(self, name: str) -> type[Sharder]:
        """The sharder with this name. Build it with `(process_group=..., src_rank=...)`."""
        return self.table().sharder(name)

    def fingerprint(self) -> dict[str, str]:
        """A digest of what each plugin offers, for ranks to compare."""
        return self.table().fingerprint

    def hooks(self, hook: str) -> dict[str, Callable[..., Any]]:
        """Each plugin's implementation of a hook, by plugin name, in the table's order."""
        with self._lock:
            plugins = self.table().plugins
            found = {i.plugin_name: i for i in getattr(self._manager.hook, hook).get_hookimpls()}
        return {p.name: found[p.name].function for p in plugins if p.name in found}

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
            return self._add(plugin, name or (origin.name if origin else None), origin)

    def unregister(self, plugin: object) -> None:
        with self._lock:
            self._discover()
            name = plugin if isinstance(plugin, str) else self._manager.get_name(plugin)
            if name is None or not self._manager.has_plugin(name):
                known = ", ".join(sorted(self._manager.contents())) or "none"
                raise ValueError(f"cannot unregister {plugin!r}: the plugins are {known}")
            self._manager.unregister(name=name)
            self._changed()

    def _add(self, plugin: object, name: str | None, origin: Candidate | None) -> str:
        if name is not None and self._manager.has_plugin(name):
            raise ValueError(
                f"cannot register a second plugin named {name!r}: choose another name, "
                f"or call unregister_plugin({name!r}) first"
            )
        name = self._manager.register(plugin, name)
        assert name is not None
        if origin is not None:
            contents = self._manager.contents()[name]
            contents.distribution, contents.version = origin.distribution, origin.version
        self._changed()
        return name

    def _origin_of(self, plugin: object) -> Candidate | None:
        """The entry point from which this object was loaded, if any."""
        return next((c for c in self._candidates or () if c.value is plugin), None)

    def _changed(self) -> None:
        self._table = None
        self._notify()

    def _notify(self) -> None:
        for callback in self._callbacks:
            callback()

    def _discover(self) -> None:
        """Load the installed plugins. One that is still being imported waits for a later call."""
        if self._candidates is None:
            self._candidates = discovery.candidates()
            self._waiting = [candidate for candidate in self._candidates if not candidate.disabled]
        if self._discovering or not self._waiting:
            return
        self._discovering = True
        ready = [c for c in self._waiting if not _is_importing(c.entry_point.module)]
        try:
            for candidate in ready:
                self._load(candidate)
                self._waiting.remove(candidate)
        finally:
            self._discovering = False
        # Last, because a filter may turn a warning into an exception.
        for candidate in ready:
            if candidate.error is not None:
                message = f"skipped the plugin {candidate.name!r}: {candidate.error}"
                warnings.warn(message, PluginWarning, stacklevel=2)

    def _load(self, candidate: Candidate) -> None:
        """Import and register an entry point, or note in it why that failed."""
        try:
            plugin = candidate.entry_point.load()
            if plugin is None:
                raise TypeError(f"{candidate.entry_point.value} is None")
            if twin := self._origin_of(plugin):
                raise ValueError(f"it is the same object as the plugin {twin.name!r}")
            if self._manager.is_registered(plugin):  # it registered itself as it was imported
                self._manager.unregister(plugin)
            self._add(plugin, candidate.name, candidate)
            candidate.value = plugin
        except PluginError as error:
            candidate.error = str(error)
        except (Exception, SystemExit) as error:
            candidate.error = _summary(error)


def _is_importing(module: str) -> bool:
    """Whether the module or its package is only half run, so that some ops do not exist yet."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    package = module.rpartition(".")[0]
    return getattr(spec, "_initializing", False) or bool(package and _is_importing(package))


def _summary(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if "importlib" not in frame.filename]
    where = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"


registry = Registry()


def register_plugin(plugin: object, name: str | None = None) -> str:
    """Add a module, an object or one marked function as a plugin, and return its name.

    Raises `PluginError`, and changes nothing, if any part of it is invalid. One that is already
    registered stays as it is. Every rank must register the same plugins.
    """
    return registry.register(plugin, name)


def unregister_plugin(plugin: object) -> None:
    """Remove a plugin, installed or registered by hand. Pass the plugin or its name."""
    registry.unregister(plugin)
