"""`list-ops`, `list-plugins` and `list-sharders`: their options, and how their rows are shown."""

import argparse
import contextlib
import difflib
import json
import sys
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any

Row = dict[str, Any]


def add_commands(commands: Any) -> None:
    ops = _add(commands, "list-ops", _list_ops, "show which plugin implements which op")
    ops.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="only ops with this in a spelling's name; with * or ?, the whole name must match",
    )
    ops.add_argument("--overrides", action="store_true", help="only those tried before another")
    ops.add_argument("--conflicts", action="store_true", help="only those in conflict")
    _add(commands, "list-plugins", _list_plugins, "show the plugins, and why any failed to load")
    sharders = _add(commands, "list-sharders", _list_sharders, "show the sharders a plan can name")
    for parser in (ops, sharders):
        parser.add_argument(
            "--plugin", action="append", metavar="NAME", help="only this plugin's; may be repeated"
        )


def _add(commands: Any, name: str, command: Any, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument("--json", action="store_true", help="print a JSON list of objects")
    parser.set_defaults(command=command, parser=parser)
    return parser


def _list_ops(options: argparse.Namespace) -> int:
    rows = _of_plugins(load_plugins().ops(), options)
    rows = [
        row
        for row in rows
        if matches(row["spellings"], options.patterns)
        and (row["overrides"] or not options.overrides)
        and (row["conflicts"] or not options.conflicts)
    ]
    columns = ["op", "plugin", "distribution", "spec", "priority", "overrides"]
    columns += ["conflicts"] * any(row["conflicts"] for row in rows)
    show(rows, columns, options.json, "ops")
    return 0


def matches(spellings: Sequence[str], patterns: Sequence[str]) -> bool:
    """Whether an op with these names is one that the patterns, if there are any, ask for."""
    globs = [p if set(p) & set("*?") else f"*{p}*" for p in patterns] or ["*"]
    return any(fnmatchcase(name, glob) for name in spellings for glob in globs)


def _list_sharders(options: argparse.Namespace) -> int:
    rows = _of_plugins(load_plugins().sharders(), options)
    columns = ["name", "plugin", "distribution", "priority", "modules"]
    columns += ["conflicts"] * any(row["conflicts"] for row in rows)
    show(rows, [*columns, "summary"], options.json, "sharders")
    return 0


def _list_plugins(options: argparse.Namespace) -> int:
    inventory = load_plugins()
    with contextlib.redirect_stdout(sys.stderr):
        rows = inventory.plugins(with_notes=True)
    if not options.json:
        rows = [{**row, "provides": _provides(row)} for row in rows]
    show(rows, ["plugin", "distribution", "version", "state", "provides"], options.json, "plugins")
    notes = [
        f"{row['plugin']}: {row[key]}" for row in rows for key in ("error", "note") if row[key]
    ]
    if notes and not options.json:
        print("", *notes, sep="\n")
    for name in inventory.unknown_disabled():
        print(
            f"shardplug: SHARDPLUG_DISABLE names {name!r}, which is not installed", file=sys.stderr
        )
    return 0


def _provides(row: Row) -> list[str]:
    counts = {"op": row["ops"], "sharder": row["sharders"]}
    counted = [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
    hooks = ("transport", "fallback", "commands")
    return counted + [hook for hook in hooks if f"shardplug_{hook}" in row["hooks"]]


def load_plugins() -> ModuleType:
    """Loads the plugins. What they print as they load must not end up among the rows."""
    from shardplug._plugins import inventory
    from shardplug._plugins.registry import registry
    from shardplug.errors import PluginWarning

    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)
        registry.table()
    return inventory


def require_plugin(name: str, parser: argparse.ArgumentParser) -> Row:
    """The plugin's row. A name that no plugin has is a usage error."""
    rows = {row["plugin"]: row for row in load_plugins().plugins()}
    if name not in rows:
        nearest = difflib.get_close_matches(name, rows, 1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "See `shardplug list-plugins`."
        parser.error(f"there is no plugin {name!r}. {hint}")
    return rows[name]


def _of_plugins(rows: list[Row], options: argparse.Namespace) -> list[Row]:
    states = {row["plugin"]: row["state"] for row in load_plugins().plugins()}
    for name in options.plugin or ():
        require_plugin(name, options.parser)
    for name, state in states.items():
        if state == "failed":
            message = f"shardplug: the plugin {name!r} failed to load: see `shardplug list-plugins`"
            print(message, file=sys.stderr)
    return [row for row in rows if not options.plugin or row["plugin"] in options.plugin]


def show(rows: Sequence[Row], columns: Sequence[str], as_json: bool, noun: str) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print(f"no {noun} found", file=sys.stderr)
    else:
        lines = [[column.upper() for column in columns]]
        lines += [[_cell(row[column]) for column in columns] for row in rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print("  ".join(map(str.ljust, line, widths)).rstrip())


def _cell(value: Any) -> str:
    text = ", ".join(value) if isinstance(value, list) else "" if value is None else str(value)
    return text or "-"
