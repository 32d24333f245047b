"""pluggy's manager, made to validate a plugin whole before it registers any part."""

import inspect
from typing import Any

import pluggy

from shardplug import hookspecs
from shardplug._plugins.plugin import Plugin, Reader


class Manager(pluggy.PluginManager):
    """Keeps, beside each plugin, what validation found in it."""

    def __init__(self) -> None:
        super().__init__("shardplug")
        self.add_hookspecs(hookspecs)
        self._contents: dict[str, Plugin] = {}

    def register(self, plugin: object, name: str | None = None) -> str | None:
        contents = Plugin(name or self.get_canonical_name(plugin), plugin)
        Reader(contents).read(self.parse_hookimpl_opts)
        registered = super().register(plugin, contents.name)
        self._contents[contents.name] = contents
        return registered

    def contents(self) -> dict[str, Plugin]:
        """What each registered plugin offers, by name."""
        return {name: self._contents[name] for name, _ in self.list_name_plugin()}

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # Before 1.7, pluggy runs a plugin's properties to see whether they are hooks.
        if inspect.isroutine(inspect.getattr_static(plugin, name, None)):
            return super().parse_hookimpl_opts(plugin, name)
        return None

    def get_canonical_name(self, plugin: object) -> str:
        # pluggy's name for an object is its address, on which ranks would disagree.
        name = stem = getattr(plugin, "__name__", None) or type(plugin).__name__
        count = 1
        while self.has_plugin(name):
            count += 1
            name = f"{stem}-{count}"
        return name
