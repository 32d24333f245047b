"""pluggy's manager, made to validate a plugin whole before it registers any part."""

import inspect
from typing import Any

import pluggy

from shardplug import hookspecs
from shardplug._plugins.reader import Reader
from shardplug._plugins.table import Plugin


class Manager(pluggy.PluginManager):
    """Knows the registered plugins by name and by object."""

    def __init__(self) -> None:
        super().__init__("shardplug")
        self.add_hookspecs(hookspecs)

    def add(self, value: object, name: str | None) -> Plugin:
        """Validate and register a module or object, and return what it offers."""
        plugin = Reader(name or self.get_canonical_name(value), value).read(
            self.parse_hookimpl_opts
        )
        self.register(value, plugin.name)
        return plugin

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
