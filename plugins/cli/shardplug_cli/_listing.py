"""`list-ops`, `list-plugins` and `list-sharders`: their options, and how their rows are shown."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any

from shardplug_cli import _inventory as inventory
from shardplug_cli._arguments import matches, require_plugin
from shardplug_cli._inventory import Row
from shardplug_cli._output import print_table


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


def _list_ops(options: argparse.Namespace) -> None:
    plugins = _chosen_plugins(options)
    rows = [
        row
        for row in inventory.ops()
        if row["plugin"] in plugins
        and matches(row["spellings"], options.patterns)
        and (row["overrides"] or not options.overrides)
        and (row["conflicts"] or not options.conflicts)
    ]
    if not options.json:
        rows = [{**row, "mesh": "yes" if row["mesh"] else "no"} for row in rows]
    columns = ["op", "plugin", "distribution", "spec", "priority", "mesh", "overrides", "conflicts"]
    _show(rows, columns, options.json, "ops")


def _list_sharders(options: argparse.Namespace) -> None:
    plugins = _chosen_plugins(options)
    rows = [row for row in inventory.sharders() if row["plugin"] in plugins]
    columns = ["name", "plugin", "distribution", "priority", "modules", "conflicts", "summary"]
    _show(rows, columns, options.json, "sharders")


def _list_plugins(options: argparse.Namespace) -> None:
    inventory.load_plugins()
    with contextlib.redirect_stdout(sys.stderr):  # the notes come from the plugins' own code
        rows = inventory.plugins()
    if not options.json:
        rows = [{**row, "provides": _provides(row)} for row in rows]
    columns = ["plugin", "distribution", "version", "state", "provides"]
    _show(rows, columns, options.json, "plugins")
    notes = [
        f"{row['plugin']}: {row[key]}" for row in rows for key in ("error", "note") if row[key]
    ]
    if notes and not options.json:
        print("", *notes, sep="\n")
    for warning in inventory.disable_warnings():
        _warn(warning)


def _provides(row: Row) -> list[str]:
    counts = {"op": row["ops"], "sharder": row["sharders"]}
    counted = [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
    hooks = ("transport", "fallback", "commands")
    return counted + [hook for hook in hooks if f"shardplug_{hook}" in row["hooks"]]


def _chosen_plugins(options: argparse.Namespace) -> list[str]:
    """The names given with --plugin, or else all. Warns of plugins whose rows will be missing."""
    plugins = inventory.load_plugins().plugins
    for name in options.plugin or ():
        require_plugin(name, options.parser)
    for name in sorted(plugins):
        if plugins[name].state == "failed":
            _warn(f"the plugin {name!r} failed to load: see `shardplug list-plugins`")
    return options.plugin or list(plugins)


def _show(rows: Sequence[Row], columns: Sequence[str], as_json: bool, noun: str) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print(f"no {noun} found", file=sys.stderr)
    else:
        has_conflicts = any(row.get("conflicts") for row in rows)
        print_table(rows, [name for name in columns if name != "conflicts" or has_conflicts])


def _warn(message: str) -> None:
    print(f"shardplug: {message}", file=sys.stderr)
