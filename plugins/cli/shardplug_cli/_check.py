"""`check`: its options, its progress and its report. `shardplug.testing.Checker` does the work."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import shardplug
from shardplug import testing
from shardplug.errors import PluginError
from shardplug_cli._arguments import matches, positive_int, require_plugin
from shardplug_cli._output import print_table

_FEW = 20  # ops, up to which each is checked more deeply and gets a line of its own
_KINDS = ("op", "sharder", "transport")
_SHARED_KEYS = ("source", "status", "cases", "gradients", "notes", "error", "device_cases")


class _Job(NamedTuple):
    kind: str
    names: list[str]
    """Its title, and the other names that a pattern may match."""
    run: Callable[[], testing.CheckResult]


class _Outcome(NamedTuple):
    kind: str
    result: testing.CheckResult


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="compare a plugin's ops, sharders and transport with torch",
        description="Compare an installed plugin's ops and sharders with dense torch, in values "
        "and gradients, and its transport with the process group.",
    )
    parser.add_argument("plugin", metavar="PLUGIN", help="its name in `shardplug list-plugins`")
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="ops, as for list-ops, or sharders and transports",
    )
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
        help="default: 1 2 3 4. With 4, ops are also tried on a 2 x 2 mesh",
    )
    parser.add_argument(
        "--device",
        choices=("cpu", "sim"),
        default="cpu",
        help="with sim, also check on the simulated accelerator (default: cpu)",
    )
    parser.add_argument(
        "--timeout",
        type=positive_int,
        default=60,
        metavar="S",
        help="seconds for a sample (default: 60)",
    )
    parser.add_argument(
        "--strict", action="store_true", help="fail if anything is unchecked, or nothing is checked"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(command=check, parser=parser)


def check(options: argparse.Namespace) -> int:
    testing.RankPool.warm_up()  # it imports torch while this process does
    options.ranks = sorted(set(options.ranks))
    plugin = require_plugin(options.plugin, options.parser)
    if plugin.state != "loaded":
        reason = plugin.error or "SHARDPLUG_DISABLE turns it off"
        return _give_up(options, f"the plugin {plugin.name!r} is not loaded: {reason}")
    ops = sorted(_own_ops(plugin), key=lambda op: op.name)
    ops = [op for op in ops if matches(_spellings(op), options.patterns)]
    depth = options.depth or (3 if len(ops) <= _FEW else 1)
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),  # what the plugin prints
            testing.Checker(
                plugin, options.ranks, depth, options.timeout, options.device
            ) as checker,
        ):
            outcomes = _check_each(_chosen(plugin, ops, checker, options))
    except PluginError as error:
        return _give_up(options, str(error), depth)
    if options.json:
        _print_json(options, depth, outcomes)
    else:
        _print_text(options, outcomes)
    totals = _totals(outcomes)
    incomplete = totals["unchecked"] or not totals["passed"]
    return int(bool(totals["failed"] or (options.strict and incomplete)))


def _own_ops(plugin: shardplug.Plugin) -> list[shardplug.Implementation]:
    own = set(shardplug.op_table().all_implementations)  # it may also hold another plugin's
    return [op for op in plugin.implementations if op in own]


def _spellings(op: shardplug.Implementation) -> list[str]:
    return [*map(shardplug.op_name, op.spellings)]


def _chosen(
    plugin: shardplug.Plugin,
    ops: list[shardplug.Implementation],
    checker: testing.Checker,
    options: argparse.Namespace,
) -> list[_Job]:
    """The checks that the patterns ask for. A pattern that matches none is a usage error."""
    jobs = []
    # The transport comes first, because a fault in it would also show in all the rest.
    if "shardplug_transport" in plugin.hooks:
        name = checker.transport_name() if options.patterns else plugin.name
        jobs.append(_Job("transport", [f"transport {name}", name], checker.check_transport))
    jobs += [_Job("op", [op.name, *_spellings(op)], partial(checker.check, op)) for op in ops]
    for kind in sorted(plugin.sharders, key=lambda kind: kind.name):
        names = [f"sharder {kind.name}", kind.name]
        jobs.append(_Job("sharder", names, partial(checker.check_sharder, kind)))
    for pattern in options.patterns:
        if not any(matches(job.names, [pattern]) for job in jobs):
            options.parser.error(
                f"no op of {plugin.name!r} matches {pattern!r}, nor does a sharder or a transport"
            )
    return [job for job in jobs if matches(job.names, options.patterns)]


def _check_each(jobs: list[_Job]) -> list[_Outcome]:
    """Run the checks, with a progress bar on a terminal and an occasional line in a log."""
    from tqdm import tqdm

    outcomes, failed, logged = [], 0, float("-inf")
    with tqdm(jobs, unit="check", leave=False, disable=None) as progress:
        for number, job in enumerate(progress, 1):
            line = f"[{number}/{len(jobs)}{f', {failed} failed' if failed else ''}] {job.names[0]}"
            progress.set_description_str(line)
            if progress.disable and (len(jobs) <= _FEW or time.monotonic() > logged + 10):
                print(line, file=sys.stderr, flush=True)
                logged = time.monotonic()
            outcomes.append(_Outcome(job.kind, job.run()))
            if outcomes[-1].result.status == "failed":
                failed += 1
                if len(jobs) > _FEW:  # the report is still far off
                    progress.write(f"failed: {job.names[0]}", sys.stderr)
    return outcomes


def _give_up(options: argparse.Namespace, error: str, depth: int | None = None) -> int:
    if options.json:
        _print_json(options, depth, [], error)
    print(f"shardplug check: {error}", file=sys.stderr)
    return 1


def _totals(outcomes: list[_Outcome]) -> dict[str, int]:
    statuses = [result.status for _, result in outcomes]
    return {status: statuses.count(status) for status in ("passed", "failed", "unchecked")}


def _print_json(
    options: argparse.Namespace,
    depth: int | None,
    outcomes: list[_Outcome],
    error: str | None = None,
) -> None:
    asked = {
        "plugin": options.plugin,
        "ranks": options.ranks,
        "depth": depth,
        "device": options.device,
    }
    rows: dict[str, list[dict[str, Any]]] = {f"{kind}s": [] for kind in _KINDS}
    for kind, result in outcomes:
        row = dataclasses.asdict(result)
        if kind != "op":
            row = {kind: result.op, **{key: row[key] for key in _SHARED_KEYS}}
        rows[f"{kind}s"].append(row)
    print(json.dumps({**asked, **_totals(outcomes), "error": error, **rows}, indent=2))


def _print_text(options: argparse.Namespace, outcomes: list[_Outcome]) -> None:
    for kind in _KINDS:
        found = [each.result for each in outcomes if each.kind == kind]
        if listed := [r for r in found if len(found) <= _FEW or r.status != "passed" or r.notes]:
            notes = ["notes"] if any(result.notes for result in listed) else []
            rows = [_row(kind, result) for result in listed]
            print_table(rows, [kind, "status", "cases", "compared", *notes])
            print()
    for kind, result in outcomes:
        if result.error:
            title = _title(result) if kind == "op" else f"{kind} {result.op}"
            print(f"FAILED {title} ({result.source})", result.error.rstrip(), "", sep="\n")
        if result.code:
            print("The smallest failing case, as a file for pytest:\n")
            print(result.code, end="\n\n")
    tally = ", ".join(f"{number} {status}" for status, number in _totals(outcomes).items())
    summary = f"{tally}, on {', '.join(map(str, options.ranks))} ranks"
    summary += " and a 2 x 2 mesh" * any(result.mesh_cases for _, result in outcomes)
    on_device = sum(result.device_cases for _, result in outcomes)
    summary += f", with {on_device} cases on {options.device}" * (options.device != "cpu")
    nothing = "it has no ops to check, and no sharders or transport"
    print(f"{options.plugin}: {summary if outcomes else nothing}")


def _row(kind: str, result: testing.CheckResult) -> dict[str, Any]:
    passed = result.status == "passed"
    compared = "values" + ", gradients" * result.gradients + ", state_dict" * (kind == "sharder")
    return {
        kind: _title(result),
        "status": result.status,
        "cases": result.cases if passed else None,
        "compared": compared if passed else None,
        "notes": "; ".join(result.notes),
    }


def _title(result: testing.CheckResult) -> str:
    return f"{result.op} for {result.spec}" if result.spec else result.op
