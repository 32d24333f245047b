"""`doctor`: what is installed, what is wrong with it, and whether two ranks can work together."""

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import sys
import textwrap
import warnings
from collections import defaultdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import shardplug
from shardplug import settings
from shardplug.hookspecs import API_VERSION
from shardplug_cli import _contributed
from shardplug_cli import _inventory as inventory

_SETTINGS = (
    settings.fallback,
    settings.check,
    settings.float32_sums,
    settings.timeout,
    settings.gather_limit,
)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="look for faults in this installation",
        description="Show versions, plugins, conflicts and the transport, and test two ranks.",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(command=doctor)


def doctor(options: argparse.Namespace) -> int:
    report: dict[str, Any] = {
        "versions": _versions(),
        "settings": {k: v for k, v in sorted(os.environ.items()) if k.startswith("SHARDPLUG_")},
        "job": None,
        "cards": [],
        "plugins": [],
        "conflicts": [],
        "wrappers": "not run",
        "transport": None,
        "self_test": "not run",
        "warnings": [],
        "problems": [],
    }
    for setting in _SETTINGS:
        try:
            setting()
        except ValueError as error:
            report["problems"].append(str(error))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            _examine(report)
    except Exception as error:  # above all a torch that does not import
        report["problems"].append(f"{type(error).__name__}: {error}")
    print(json.dumps(report, indent=2) if options.json else _text(report))
    return int(bool(report["problems"]))


def _versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for name in ("shardplug", "torch", "numpy", "pluggy"):
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            found[name] = None
    found["plugin API"] = API_VERSION
    return {**found, "Python": platform.python_version(), "platform": platform.platform()}


def _examine(report: dict[str, Any]) -> None:
    shardplug.testing.RankPool.warm_up()  # it imports torch while this process does
    _examine_job(report)
    report["conflicts"] = _conflicts()
    report["plugins"] = plugins = inventory.plugins()
    problems = report["problems"]
    problems += [f"the plugin {p['plugin']!r} failed: {p['error']}" for p in plugins if p["error"]]
    problems += [
        f"{' and '.join(map(repr, each['plugins']))} conflict over {each['what']}"
        for each in report["conflicts"]
    ]
    report["warnings"] += inventory.disable_warnings()
    report["wrappers"] = "failed"
    shardplug.check_torch()  # if this raises, no rank would start either
    report["wrappers"] = "passed"
    _examine_ranks(report)


def _examine_job(report: dict[str, Any]) -> None:
    """Report what `init` would find here, without joining anything."""
    import torch

    if device := torch.accelerator.current_accelerator():
        count = torch.get_device_module(device).device_count()
        report["cards"] = [f"{device.type}:{index}" for index in range(count)]
    try:
        job = shardplug.find_job()
    except ValueError as error:
        report["problems"].append(str(error))
        return
    report["job"] = dataclasses.asdict(job)
    if job.doubt:
        report["warnings"].append(f"a script would run alone here: {job.doubt}")


def _examine_ranks(report: dict[str, Any]) -> None:
    from shardplug.testing import RankError, RankPool

    with warnings.catch_warnings(record=True) as caught, RankPool(2, timeout=60) as pool:
        warnings.simplefilter("default")
        warnings.simplefilter("ignore", shardplug.errors.PluginWarning)
        try:
            report["transport"] = pool.run(lambda: shardplug.group_of().transport.name)[0]
            pool.run(_self_test)
            report["self_test"] = "passed"
        except RankError as error:
            report["self_test"] = "failed"
            report["problems"].append(f"the self-test failed: {error}")
    report["warnings"] += [str(warning.message) for warning in caught]


def _conflicts() -> list[dict[str, Any]]:
    """Each op, sharder, fallback or command to which several plugins have an equal claim."""
    table = inventory.load_plugins()
    claims: dict[str, set[str]] = defaultdict(set)
    for op in table.all_implementations:
        what = op.name + (f" for {op.spec.__name__}" if op.spec else "")
        claims[f"{what} at priority {op.priority}"].add(op.plugin)
    for row in inventory.sharders():
        claims[f"the sharder {row['name']!r} at priority {row['priority']}"].add(row["plugin"])
    for plugin in table.plugins.values():
        if plugin.fallback and not plugin.bundled:
            claims["the fallback"].add(plugin.name)
        for name in plugin.commands:
            claims[f"the command {name!r}"].add(plugin.name)
    for entry, name in _contributed.announced():
        claims[f"the command {entry.name!r}"].add(name)
    return [{"what": k, "plugins": sorted(names)} for k, names in claims.items() if len(names) > 1]


def _self_test() -> None:
    """Run on both ranks. It tests each kind of collective, and then two sharded layers."""
    import torch

    from shardplug.testing import assert_equals_dense

    group = shardplug.group_of()
    ones, twos = torch.tensor([1.0, 2, 3]), torch.tensor([10.0, 20, 30])
    mine, rank = (ones, twos)[group.rank], group.rank
    results = {
        "all_reduce": (group.all_reduce(mine.clone()), [11, 22, 33]),
        "all_gather": (group.all_gather(mine), [1, 2, 3, 10, 20, 30]),
        "reduce_scatter": (group.reduce_scatter(mine, [1, 2]), ([11], [22, 33])[rank]),
        "all_to_all": (
            group.all_to_all(mine, [1, 2], [rank + 1] * 2),
            ([1, 10], [2, 3, 20, 30])[rank],
        ),
    }
    for name, (found, expected) in results.items():
        if found.tolist() != expected:
            raise AssertionError(f"{name} gave {found.tolist()} in place of {expected}")

    def layers(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(torch.nn.functional.linear(x, up).relu(), down)

    specs = [[None, *(shardplug.ChunkShardingSpec(dim, [0, 1]) for dim in (0, 1))]]
    assert_equals_dense(
        layers, torch.randn(3, 4), torch.randn(5, 4), torch.randn(2, 5), specs=specs
    )


def _text(report: dict[str, Any]) -> str:
    def plugin(row: dict[str, Any]) -> str:
        origin = f"{row['plugin']} ({row['distribution']} {row['version']}): {row['state']}"
        return origin + (f"; {row['note']}" if row["note"] else "")

    def job(row: dict[str, Any]) -> str:
        meeting = f", meeting at {row['address']}:{row['port']}" if row["port"] else ""
        return f"{row['launcher']}: rank {row['rank']} of {row['size']}{meeting}"

    launched = report["job"] and report["job"]["launcher"]
    sections = {
        **{name: [found or "not installed"] for name, found in report["versions"].items()},
        "settings": [f"{name}={value}" for name, value in report["settings"].items()],
        "launcher": [job(report["job"])] if launched else [],
        "cards": [" ".join(report["cards"]) or "none"],
        "plugins": list(map(plugin, report["plugins"])),
        "conflicts": [each["what"] for each in report["conflicts"]],
        "wrappers": [f"self-test {report['wrappers']} on this torch"],
        "transport": [report["transport"] or "unknown"],
        "self-test": [f"{report['self_test']} on 2 ranks"],
    }
    lines = [
        f"{'' if index else name:12}{line}"
        for name, found in sections.items()
        for index, line in enumerate(found or ["none"])
    ]
    found = [f"{kind}: {text}" for kind in ("warning", "problem") for text in report[f"{kind}s"]]
    lines += ["", *(textwrap.indent(text, "  ").lstrip() for text in found)]
    if not report["problems"]:
        lines.append("No problems found.")
    return "\n".join(lines)
