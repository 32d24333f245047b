"""Finds the commands that plugins add, importing as little as it can."""

import argparse
import contextlib
import inspect
import sys
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NoReturn

from shardplug._plugins import commands, discovery
from shardplug_cli._arguments import load_plugins, no_such


def declared() -> list[tuple[EntryPoint, str]]:
    """The entry points that announce a command, each with the name of the plugin it belongs to."""
    plugins = {_package(entry): entry.name for entry in entry_points(group="shardplug")}
    found = [
        (entry, plugins.get(_package(entry), entry.name))
        for entry in entry_points(group="shardplug.commands")
        if entry.name not in commands.BUILT_IN
    ]
    enabled = [item for item in found if not discovery.disabling(item[1])]
    return sorted(enabled, key=lambda item: (item[0].name, item[0].value))


def parser_for(name: str, fail: Callable[[str], NoReturn]) -> argparse.ArgumentParser:
    """The parser of a plugin's command. Only one that no entry point announces loads them all."""
    announced = declared()
    entries = [entry for entry, _ in announced if entry.name == name]
    known = [*commands.BUILT_IN, *(entry.name for entry, _ in announced)]
    if entries:
        offers = {entry.value: _load(entry) for entry in entries}
    else:
        plugins = load_plugins().plugins.values()
        offers = {
            plugin.name: plugin.commands[name] for plugin in plugins if name in plugin.commands
        }
        known += [command for plugin in plugins for command in plugin.commands]
    if not offers:
        fail(no_such("command", name, known))
    if len(offers) > 1:
        rivals = " and ".join(map(repr, offers))
        fail(f"{rivals} each add the command {name!r}. Turn one off with SHARDPLUG_DISABLE")
    return offers.popitem()[1]


def _load(entry: EntryPoint) -> argparse.ArgumentParser:
    """The parser of the command that this entry point announces. Exits if it is faulty."""
    parsers: dict[str, argparse.ArgumentParser] = {}
    faults = []
    try:
        with contextlib.redirect_stdout(sys.stderr):
            for hook in _hooks(entry.load()):
                added, wrong = commands.read(hook)
                parsers |= added
                faults += wrong
    except Exception as error:
        faults.append(f"{type(error).__name__}: {error}")
    if not faults and entry.name not in parsers:
        faults.append("it has no shardplug_commands, marked with @hookimpl, that adds this command")
    if faults:
        sys.exit(f"shardplug: cannot load {entry.name!r} from {entry.value}: {'; '.join(faults)}")
    return parsers[entry.name]


def _hooks(plugin: object) -> list[Callable[..., Any]]:
    """The plugin's `shardplug_commands` hooks. The plugin manager would import torch."""
    names = [n for n in dir(plugin) if inspect.isroutine(inspect.getattr_static(plugin, n, None))]
    marks = {name: getattr(getattr(plugin, name), "shardplug_impl", None) for name in names}
    return [
        getattr(plugin, name)
        for name, mark in marks.items()
        if mark and (mark.get("specname") or name) == "shardplug_commands"
    ]


def _package(entry: EntryPoint) -> str:
    return entry.module.partition(".")[0]
