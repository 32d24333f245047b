"""Reads and validates the subcommands that a plugin adds. It does not import torch."""

import argparse
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from shardplug._plugins.manager import Manager
from shardplug.errors import PluginError

BUILT_IN = ("check", "doctor", "list-ops", "list-plugins", "list-sharders", "new-plugin", "run")


def read_commands(plugin: object) -> dict[str, argparse.ArgumentParser]:
    """The parser of each command that a module or object adds with `shardplug_commands`.

    It neither registers the plugin nor imports torch. Raises `PluginError` if a command is invalid.
    """
    parsers, manager = {}, Manager()
    for name in dir(plugin):
        options = manager.parse_hookimpl_opts(plugin, name)
        if options and (options.get("specname") or name) == "shardplug_commands":
            parsers.update(parsers_from(getattr(plugin, name)))
    return parsers


def parsers_from(hook: Callable[..., Any]) -> dict[str, argparse.ArgumentParser]:
    """Call one `shardplug_commands` hook, and return the parsers that it adds."""
    found = inspect.signature(hook)
    if list(found.parameters) != ["commands"] or not _takes_one(hook):
        raise PluginError(hook, f"expects signature (commands), but found {found}")
    commands = argparse.ArgumentParser(prog="shardplug").add_subparsers()
    if hook(commands) is not None:
        raise PluginError(hook, "must call commands.add_parser, and return nothing")
    if faults := [fault for item in commands.choices.items() for fault in _faults(*item)]:
        raise PluginError(hook, "; ".join(faults))
    return dict(commands.choices)


def _faults(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    if not re.fullmatch(r"\w[\w-]*", name):
        yield f"a command's name has letters, digits and hyphens, unlike {name!r}"
    if name in BUILT_IN:
        yield f"{name!r} is one of shardplug's own commands"
    if not _takes_one(parser.get_default("command")):
        yield f"{name!r} needs set_defaults(command=f), where f takes the parsed options"


def _takes_one(function: Any) -> bool:
    """Whether this is an ordinary function that can be called with one argument."""
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return not inspect.iscoroutinefunction(function)
