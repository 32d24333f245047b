"""Validates the subcommands that a plugin adds. It needs no torch, so neither need they."""

import argparse
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

BUILT_IN = ("check", "doctor", "list-ops", "list-plugins", "list-sharders", "new-plugin", "run")


def read(hook: Callable[..., Any]) -> tuple[dict[str, argparse.ArgumentParser], list[str]]:
    """The parser of each command that a `shardplug_commands` adds, and what is wrong with them."""
    found = inspect.signature(hook)
    if list(found.parameters) != ["commands"] or not _takes_one(hook):
        return {}, [f"expects signature (commands), but found {found}"]
    commands = argparse.ArgumentParser(prog="shardplug").add_subparsers()
    if hook(commands) is not None:
        return {}, ["must call commands.add_parser, and return nothing"]
    parsers = dict(commands.choices)
    return parsers, [fault for item in parsers.items() for fault in _faults(*item)]


def _faults(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    if not re.fullmatch(r"\w[\w-]*", name):
        yield f"a command's name has letters, digits and hyphens, unlike {name!r}"
    if name in BUILT_IN:
        yield f"{name!r} is one of shardplug's own commands"
    command = parser.get_default("command")
    if not callable(command) or not _takes_one(command):
        yield f"{name!r} needs set_defaults(command=f), where f takes the parsed options"


def _takes_one(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return not inspect.iscoroutinefunction(function)
