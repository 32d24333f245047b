"""`check`: its options, its progress and its report. `shardplug.testing._check` does the work."""

import argparse
import contextlib
import dataclasses
import json
import shutil
import sys
import time
from typing import TYPE_CHECKING, Any

from shardplug.cli._listing import load_plugins, matches, require_plugin, show
from shardplug.cli._run import count

if TYPE_CHECKING:
    from shardplug.testing._check.checker import Result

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
        type=count,
        metavar="N",
        help=f"try 3N samples of an op, and N cuts of each dim (default: 3 for up to {_FEW} ops, "
        "and 1 for more)",
    )
    parser.add_argument(
        "--ranks", type=count, nargs="+", default=[1, 2, 3, 4], metavar="N", help="default: 1 2 3 4"
    )
    parser.add_argument(
        "--timeout", type=count, default=60, metavar="S", help="seconds for a sample (default: 60)"
    )
    parser.add_argument("--strict", action="store_true", help="fail if an op is unchecked")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(command=_check, parser=parser)


def _check(options: argparse.Namespace) -> int:
    from shardplug.testing._server import shared_server

    shared_server()  # it imports torch while this process does
    from shardplug.testing._check.checker import BadSampleError, Checker

    inventory = load_plugins()
    row = require_plugin(options.plugin, options.parser)
    report: dict[str, Any] = {
        "plugin": options.plugin,
        "ranks": sorted(set(options.ranks)),
        "depth": None,
    }
    if row["state"] != "loaded":
        reason = row["error"] or "SHARDPLUG_DISABLE turns it off"
        return _give_up(report, f"the plugin {options.plugin!r} is not loaded: {reason}", options)
    table = inventory.registry.table()
    plugin = next(found for found in table.plugins if found.name == options.plugin)
    every = sorted((e.op for e in table.entries if e.plugin is plugin), key=lambda op: op.name)
    names = {op: list(map(inventory.op_name, op.spellings)) for op in every}
    for pattern in options.patterns:
        if not any(matches(names[op], [pattern]) for op in every):
            options.parser.error(f"no op of {plugin.name!r} matches {pattern!r}")
    ops = [op for op in every if matches(names[op], options.patterns)]
    report["depth"] = depth = options.depth or (3 if len(ops) <= _FEW else 1)

    results: list[Result] = []
    progress = _Progress(len(ops))
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),  # what the plugin prints
            contextlib.closing(Checker(plugin, report["ranks"], depth, options.timeout)) as checker,
        ):
            for op in ops:
                progress.show(results, op.name)
                results.append(result := checker.check(op))
                order = table.entries_for(op.spellings[0])
                rivals = [e.plugin.name for e in order if e.slot[0] >= op.mark.priority]
                for rival in sorted(set(rivals) - {plugin.name}):
                    result.notes.append(f"in use, the plugin {rival!r} may come before it")
    except BadSampleError as error:
        return _give_up(report, str(error), options)
    finally:
        progress.clear()

    totals = {
        key: sum(r.status == key for r in results) for key in ("passed", "failed", "unchecked")
    }
    if options.json:
        rows = list(map(dataclasses.asdict, results))
        print(json.dumps({**report, **totals, "error": None, "ops": rows}, indent=2))
    else:
        _print(results)
        tally = ", ".join(f"{number} {key}" for key, number in totals.items())
        ranks = ", ".join(map(str, report["ranks"]))
        print(
            f"{plugin.name}: " + (f"{tally}, on {ranks} ranks" if ops else "it has no ops to check")
        )
    return int(bool(totals["failed"] or (options.strict and totals["unchecked"])))


def _give_up(report: dict[str, Any], error: str, options: argparse.Namespace) -> int:
    if options.json:
        totals = {"passed": 0, "failed": 0, "unchecked": 0}
        print(json.dumps({**report, **totals, "error": error, "ops": []}, indent=2))
    print(f"shardplug check: {error}", file=sys.stderr)
    return 1


def _print(results: "list[Result]") -> None:
    def title(result: "Result") -> str:
        return result.op + (f" for {result.spec}" if result.spec else "")

    rows = [
        {
            "op": title(result),
            "status": result.status,
            "cases": result.cases if result.status == "passed" else None,
            "compared": result.status == "passed"
            and ["values", "gradients"][: 1 + result.gradients],
            "notes": "; ".join(result.notes),
        }
        for result in results
        if len(results) <= _FEW or result.status != "passed" or result.notes
    ]
    if rows:
        columns = ["op", "status", "cases", "compared"] + ["notes"] * any(r["notes"] for r in rows)
        show([{**row, "compared": row["compared"] or None} for row in rows], columns, False, "ops")
        print()
    for result in results:
        if result.error:
            print(f"FAILED {title(result)} ({result.source})", result.error.rstrip(), "", sep="\n")
        if result.code:
            print("The smallest failing case, as a file for pytest:\n")
            print(result.code, end="\n\n")


class _Progress:
    """One line that changes on a terminal. In a log, a line for each op or every ten seconds."""

    def __init__(self, total: int) -> None:
        self._total, self._shown, self._live = total, float("-inf"), sys.stderr.isatty()

    def show(self, done: "list[Result]", name: str) -> None:
        failed = sum(result.status == "failed" for result in done)
        if self._total > _FEW and done and done[-1].status == "failed":  # the report is far off
            self.clear()
            print(f"failed: {done[-1].op}", file=sys.stderr)
        line = f"[{len(done) + 1}/{self._total}{f', {failed} failed' * bool(failed)}] {name}"
        if self._live:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\033[K{line[:width]}", end="", file=sys.stderr, flush=True)
        elif self._total <= _FEW or time.monotonic() > self._shown + 10:
            print(line, file=sys.stderr, flush=True)
            self._shown = time.monotonic()

    def clear(self) -> None:
        if self._live:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
