"""`check`: its options, its progress and its report. `shardplug.testing.Checker` does the work."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import sys
import time
from typing import Any

import shardplug
from shardplug import testing
from shardplug.errors import PluginError
from shardplug_cli._arguments import matches, positive_int, require_plugin
from shardplug_cli._output import print_table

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
    testing.RankPool.warm_up()  # it imports torch while this process does
    options.ranks = sorted(set(options.ranks))
    plugin = require_plugin(options.plugin, options.parser)
    if plugin.state != "loaded":
        reason = plugin.error or "SHARDPLUG_DISABLE turns it off"
        return _give_up(options, f"the plugin {plugin.name!r} is not loaded: {reason}")
    ops = _chosen_ops(plugin, options)
    depth = options.depth or (3 if len(ops) <= _FEW else 1)
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),  # what the plugin prints
            testing.Checker(plugin, options.ranks, depth, options.timeout) as checker,
        ):
            results = _check_each(checker, ops)
    except PluginError as error:
        return _give_up(options, str(error), depth)
    if options.json:
        _print_json(options, depth, results)
    else:
        _print_text(options, results)
    totals = _totals(results)
    return int(bool(totals["failed"] or (options.strict and totals["unchecked"])))


def _chosen_ops(
    plugin: shardplug.Plugin, options: argparse.Namespace
) -> list[shardplug.Implementation]:
    """The plugin's ops that the patterns ask for. A pattern that matches none is a usage error."""
    own = set(shardplug.op_table().all_implementations)  # it may also hold another plugin's
    names = {
        op: [*map(shardplug.op_name, op.spellings)] for op in plugin.implementations if op in own
    }
    for pattern in options.patterns:
        if not any(matches(spellings, [pattern]) for spellings in names.values()):
            options.parser.error(f"no op of {plugin.name!r} matches {pattern!r}")
    chosen = [op for op in names if matches(names[op], options.patterns)]
    return sorted(chosen, key=lambda op: op.name)


def _check_each(
    checker: testing.Checker, ops: list[shardplug.Implementation]
) -> list[testing.CheckResult]:
    """Check the ops, with a progress bar on a terminal and an occasional line in a log."""
    from tqdm import tqdm

    results, failed, logged = [], 0, float("-inf")
    with tqdm(ops, unit="op", leave=False, disable=None) as progress:
        for number, op in enumerate(progress, 1):
            line = f"[{number}/{len(ops)}{f', {failed} failed' if failed else ''}] {op.name}"
            progress.set_description_str(line)
            if progress.disable and (len(ops) <= _FEW or time.monotonic() > logged + 10):
                print(line, file=sys.stderr, flush=True)
                logged = time.monotonic()
            results.append(checker.check(op))
            if results[-1].status == "failed":
                failed += 1
                if len(ops) > _FEW:  # the report is still far off
                    progress.write(f"failed: {op.name}", sys.stderr)
    return results


def _give_up(options: argparse.Namespace, error: str, depth: int | None = None) -> int:
    if options.json:
        _print_json(options, depth, [], error)
    print(f"shardplug check: {error}", file=sys.stderr)
    return 1


def _totals(results: list[testing.CheckResult]) -> dict[str, int]:
    statuses = [result.status for result in results]
    return {status: statuses.count(status) for status in ("passed", "failed", "unchecked")}


def _print_json(
    options: argparse.Namespace,
    depth: int | None,
    results: list[testing.CheckResult],
    error: str | None = None,
) -> None:
    asked = {"plugin": options.plugin, "ranks": options.ranks, "depth": depth}
    rows = list(map(dataclasses.asdict, results))
    print(json.dumps({**asked, **_totals(results), "error": error, "ops": rows}, indent=2))


def _print_text(options: argparse.Namespace, results: list[testing.CheckResult]) -> None:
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


def _row(result: testing.CheckResult) -> dict[str, Any]:
    passed = result.status == "passed"
    compared = "values, gradients" if result.gradients else "values"
    return {
        "op": _title(result),
        "status": result.status,
        "cases": result.cases if passed else None,
        "compared": compared if passed else None,
        "notes": "; ".join(result.notes),
    }


def _title(result: testing.CheckResult) -> str:
    return f"{result.op} for {result.spec}" if result.spec else result.op
