"""The kinds of argument that several commands take: counts, plugins' names and ops' patterns."""

import argparse
import contextlib
import difflib
import sys
import warnings
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from shardplug.errors import PluginWarning

if TYPE_CHECKING:
    from shardplug import OpTable


def positive_int(text: str) -> int:
    return whole_number(text, least=1)


def whole_number(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more, not {text!r}")
    return int(text)


def matches(spellings: Sequence[str], patterns: Sequence[str]) -> bool:
    """Whether an op with these names is one that the patterns, if there are any, ask for."""
    globs = [p if set(p) & set("*?") else f"*{p}*" for p in patterns] or ["*"]
    return any(fnmatchcase(name, glob) for name in spellings for glob in globs)


def load_plugins() -> "OpTable":
    """Load the plugins, and keep what they print meanwhile out of the command's output."""
    from shardplug import op_table

    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)  # the commands report failures themselves
        return op_table()


def require_plugin(name: str, parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The plugin's row in `list-plugins`. A name that no plugin has is a usage error."""
    from shardplug_cli import _inventory as inventory

    load_plugins()
    rows = {row["plugin"]: row for row in inventory.plugins()}
    if name not in rows:
        parser.error(no_such("plugin", name, rows))
    return rows[name]


def no_such(noun: str, name: str, known: Iterable[str]) -> str:
    """The message for an unknown name, with the nearest known one."""
    nearest = difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else "See `shardplug list-plugins`."
    return f"there is no {noun} {name!r}. {hint}"
