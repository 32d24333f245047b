"""Gives the core's public modules the names that the bundled tools implement."""

from importlib import import_module
from typing import Any


def forward(namespace: dict[str, Any], package: str, name: str) -> object:
    """Import a name from a tool into a module's namespace, and keep `torch.compile` out of it."""
    value = namespace[name] = getattr(import_module(package), name)
    import_module("shardplug._api").keep_eager(package, [value])
    return value


def forward_the_rest(namespace: dict[str, Any], package: str) -> None:
    """Have a module take from a tool, on first use, the names in its `__all__` that it lacks.

    A tool imports the public modules itself, so they cannot import it until they are complete.
    """

    def look_up(name: str) -> object:
        if name not in namespace["__all__"]:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return forward(namespace, package, name)

    namespace.update(__getattr__=look_up, __dir__=lambda: {*namespace, *namespace["__all__"]})
