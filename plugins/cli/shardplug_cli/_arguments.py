"""The kinds of argument that several commands take: counts, plugins' names and ops' patterns."""

import argparse
import difflib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import shardplug
from shardplug_cli._inventory import load_plugins


def positive_int(text: str) -> int:
    return whole_number(text, least=1)


def whole_number(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more, not {text!r}")
    return int(text)


def matches(spellings: Sequence[str], patterns: Sequence[str]) -> bool:
    """Whether any name of an op matches any pattern. With no patterns, every op matches."""
    globs = [p if set(p) & set("*?") else f"*{p}*" for p in patterns] or ["*"]
    return any(fnmatchcase(name, glob) for name in spellings for glob in globs)


def require_plugin(name: str, parser: argparse.ArgumentParser) -> "shardplug.Plugin":
    """The plugin with this name, loaded or not. A name that no plugin has is a usage error."""
    plugins = load_plugins().plugins
    if name not in plugins:
        parser.error(no_such("plugin", name, plugins))
    return plugins[name]


def no_such(noun: str, name: str, known: Iterable[str]) -> str:
    """The message for an unknown name, with the nearest known one."""
    nearest = difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else "See `shardplug list-plugins`."
    return f"there is no {noun} {name!r}. {hint}"
