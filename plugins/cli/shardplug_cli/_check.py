"""`check`: its options, its progress and its report. `shardplug_testing._check` does the work."""

import argparse
import contextlib
import dataclasses
import json
import shutil
import sys
import time
from typing import TYPE_CHECKING, Any

from shardplug_cli._arguments import load_plugins, matches, positive_int, require_plugin
from shardplug_cli._output import print_table

if TYPE_CHECKING:
    from shardplug import Implementation as Op
    from shardplug import Plugin
    from shardplug_testing._check.checker import Result

_FEW = 20  # ops, up to which each is checked more deeply and gets a line of its own


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="compare a plugin's ops with dense torch",
        description="Compare an installed plugin's ops with dense torch, in values and gradients.",
    )
    parser.add_argument("plugin", metavar="PLUGIN", help="its name in `shardplug list-plugins`")
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="ops, as for list-ops")
    parser.add_argument(
        "--depth",
        type=positive_int,
        metavar="N",
        help=f"try 3N samples of an op, and N cuts of each dim (default: 3 for up to {_FEW} ops, "
        "and 1 for more)",
    )
    parser.add_argument(
        "--ranks",
        type=positive_int,
        nargs="+",
        default=[1, 2, 3, 4],
        metavar="N",
        help="default: 1 2 3 4",
    )
    parser.add_argument(
        "--timeout",
        type=positive_int,
        default=60,
        metavar="S",
        help="seconds for a sample (default: 60)",
    )
    parser.add_argument("--strict", action="store_true", help="fail if an op is unchecked")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(command=check, parser=parser)


def check(options: argparse.Namespace) -> int:
    from shardplug_testing._server import shared_server

    shared_server()  # it imports torch while this process does
    from shardplug_testing._check.checker import BadSampleError

    options.ranks = sorted(set(options.ranks))
    row = require_plugin(options.plugin, options.parser)
    if row["state"] != "loaded":
        reason = row["error"] or "SHARDPLUG_DISABLE turns it off"
        return _give_up(options, None, f"the plugin {options.plugin!r} is not loaded: {reason}")
    plugin = load_plugins().plugins[options.plugin]
    ops = _chosen_ops(plugin, options)
    depth = options.depth or (3 if len(ops) <= _FEW else 1)
    try:
        results = _check_ops(plugin, ops, depth, options)
    except BadSampleError as error:
        return _give_up(options, depth, str(error))
    if options.json:
        _print_json(options, depth, results)
    else:
        _print_text(options, results)
    totals = _totals(results)
    return int(bool(totals["failed"] or (options.strict and totals["unchecked"])))


def _chosen_ops(plugin: "Plugin", options: argparse.Namespace) -> "list[Op]":
    """The plugin's ops that the patterns ask for. One that matches none is a usage error."""
    from shardplug import op_name

    every = [op for op in load_plugins().all_implementations if op.plugin == plugin.name]
    names = {op: list(map(op_name, op.spellings)) for op in every}
    for pattern in options.patterns:
        if not any(matches(names[op], [pattern]) for op in every):
            options.parser.error(f"no op of {plugin.name!r} matches {pattern!r}")
    chosen = [op for op in every if matches(names[op], options.patterns)]
    return sorted(chosen, key=lambda op: (op.name, plugin.implementations.index(op)))


def _check_ops(
    plugin: "Plugin", ops: "list[Op]", depth: int, options: argparse.Namespace
) -> "list[Result]":
    from shardplug_testing._check.checker import Checker

    results: list[Result] = []
    progress = _Progress(len(ops))
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),  # what the plugin prints
            contextlib.closing(Checker(plugin, options.ranks, depth, options.timeout)) as checker,
        ):
            for op in ops:
                progress.show(results, op.name)
                results.append(checker.check(op))
    finally:
        progress.erase()
    return results


def _give_up(options: argparse.Namespace, depth: int | None, error: str) -> int:
    if options.json:
        _print_json(options, depth, [], error)
    print(f"shardplug check: {error}", file=sys.stderr)
    return 1


def _totals(results: "list[Result]") -> dict[str, int]:
    statuses = [result.status for result in results]
    return {status: statuses.count(status) for status in ("passed", "failed", "unchecked")}


def _print_json(
    options: argparse.Namespace,
    depth: int | None,
    results: "list[Result]",
    error: str | None = None,
) -> None:
    asked = {"plugin": options.plugin, "ranks": options.ranks, "depth": depth}
    rows = list(map(dataclasses.asdict, results))
    print(json.dumps({**asked, **_totals(results), "error": error, "ops": rows}, indent=2))


def _print_text(options: argparse.Namespace, results: "list[Result]") -> None:
    listed = [r for r in results if len(results) <= _FEW or r.status != "passed" or r.notes]
    if listed:
        notes = ["notes"] if any(result.notes for result in listed) else []
        print_table(list(map(_row, listed)), ["op", "status", "cases", "compared", *notes])
        print()
    for result in results:
        if result.error:
            print(f"FAILED {_title(result)} ({result.source})", result.error.rstrip(), "", sep="\n")
        if result.code:
            print("The smallest failing case, as a file for pytest:\n")
            print(result.code, end="\n\n")
    tally = ", ".join(f"{number} {status}" for status, number in _totals(results).items())
    summary = f"{tally}, on {', '.join(map(str, options.ranks))} ranks"
    print(f"{options.plugin}: {summary if results else 'it has no ops to check'}")


def _row(result: "Result") -> dict[str, Any]:
    passed = result.status == "passed"
    compared = "values, gradients" if result.gradients else "values"
    return {
        "op": _title(result),
        "status": result.status,
        "cases": result.cases if passed else None,
        "compared": compared if passed else None,
        "notes": "; ".join(result.notes),
    }


def _title(result: "Result") -> str:
    return f"{result.op} for {result.spec}" if result.spec else result.op


class _Progress:
    """One line that changes on a terminal. In a log, a line for each op or every ten seconds."""

    def __init__(self, total: int) -> None:
        self._total, self._shown, self._live = total, float("-inf"), sys.stderr.isatty()

    def show(self, done: "list[Result]", name: str) -> None:
        if self._total > _FEW and done and done[-1].status == "failed":  # the report is far off
            self.erase()
            print(f"failed: {done[-1].op}", file=sys.stderr)
        failed = _totals(done)["failed"]
        failures = f", {failed} failed" if failed else ""
        line = f"[{len(done) + 1}/{self._total}{failures}] {name}"
        if self._live:
            self.erase()
            width = shutil.get_terminal_size().columns - 1
            print(line[:width], end="", file=sys.stderr, flush=True)
        elif self._total <= _FEW or time.monotonic() > self._shown + 10:
            print(line, file=sys.stderr, flush=True)
            self._shown = time.monotonic()

    def erase(self) -> None:
        if self._live:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
