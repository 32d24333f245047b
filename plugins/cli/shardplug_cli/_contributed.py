"""Finds the commands that plugins add, importing as little as it can."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Collection
from importlib.metadata import EntryPoint, entry_points
from typing import NoReturn

from shardplug import read_commands, settings
from shardplug.errors import PluginError
from shardplug_cli._arguments import no_such
from shardplug_cli._inventory import load_plugins


def announced() -> list[tuple[EntryPoint, str]]:
    """The entry points that announce a command, each with the name of the plugin it belongs to."""
    plugins = {_package(entry): entry.name for entry in entry_points(group="shardplug")}
    entries = sorted(entry_points(group="shardplug.commands"), key=lambda e: (e.name, e.value))
    found = [(entry, plugins.get(_package(entry), entry.name)) for entry in entries]
    return [(entry, plugin) for entry, plugin in found if not settings.is_disabled(plugin)]


def parser_for(
    name: str, built_in: Collection[str], fail: Callable[[str], NoReturn]
) -> argparse.ArgumentParser:
    """The parser of a plugin's command. Unless it is announced, all plugins have to be loaded."""
    entries = [entry for entry, _ in announced()]
    offers = {entry.value: _load(entry) for entry in entries if entry.name == name}
    if not offers:
        plugins = load_plugins().plugins.values()
        offers = {p.name: p.commands[name] for p in plugins if name in p.commands}
        if not offers:
            added = [command for plugin in plugins for command in plugin.commands]
            fail(no_such("command", name, [*built_in, *(entry.name for entry in entries), *added]))
    if len(offers) > 1:
        rivals = " and ".join(map(repr, offers))
        fail(f"{rivals} each add the command {name!r}. Turn one off with SHARDPLUG_DISABLE")
    return offers.popitem()[1]


def _load(entry: EntryPoint) -> argparse.ArgumentParser:
    """The parser of the command that this entry point announces. Exits if it is faulty."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            if parser := read_commands(entry.load()).get(entry.name):
                return parser
        fault = "it has no shardplug_commands, marked with @hookimpl, that adds this command"
    except Exception as error:
        is_invalid = isinstance(error, PluginError) and error.plugin is not None
        fault = str(error) if is_invalid else f"{type(error).__name__}: {error}"
    sys.exit(f"shardplug: cannot load {entry.name!r} from {entry.value}: {fault}")


def _package(entry: EntryPoint) -> str:
    return entry.module.partition(".")[0]
