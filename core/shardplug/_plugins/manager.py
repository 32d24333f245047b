"""pluggy's manager, adapted to plugins that have properties or that run on many ranks."""

import inspect
from typing import Any

import pluggy

from shardplug import hookspecs


class Manager(pluggy.PluginManager):
    """Knows the registered plugins by name and by object."""

    def __init__(self) -> None:
        super().__init__("shardplug")
        self.add_hookspecs(hookspecs)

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
