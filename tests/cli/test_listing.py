"""The listing commands, on top of whatever is installed."""

import json
import os
import subprocess
import sys

import pytest
from tests.plugins.conftest import site  # noqa: F401
from tests.plugins.fakes import Site, op_source

from shardplug.cli import main

SHARDER = '''
class Rows(Sharder):
    """Splits rows.

    And more."""
    name, module_types = "rows", (torch.nn.Linear, "Conv1D")
    def shard(self, module): ...
@hookimpl
def shardplug_sharders(): return [Rows]
@hookimpl
def shardplug_status(): return "all is well"
'''


@pytest.fixture
def cli(site, capsys):  # noqa: F811
    linear = "torch.nn.functional.linear"
    site.install(
        "base", op_source(linear, options="priority=-1, mesh=True") + op_source("torch.add")
    )
    site.install("broken", "raise ImportError('no libfoo')")
    site.install("top", "print('hello')\n" + op_source(linear) + op_source("torch.add") + SHARDER)

    def run(*argv):
        assert main(argv) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in argv else out.splitlines()

    return run


def test_list_ops(cli):
    assert cli("list-ops") == [
        "OP                          PLUGIN  DISTRIBUTION  SPEC  PRIORITY  MESH  OVERRIDES  CONFLICTS",  # noqa: E501
        "torch.add                   base    fake-base     -     0         no    -          top",
        "torch.add                   top     fake-top      -     0         no    -          base",
        "torch.nn.functional.linear  top     fake-top      -     0         no    base       -",
        "torch.nn.functional.linear  base    fake-base     -     -1        yes   -          -",
    ]
    assert [row["mesh"] for row in cli("list-ops", "--json", "linear")] == [False, True]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (["linear"], ["linear top", "linear base"]),
        (["Tensor.__add__"], ["add base", "add top"]),
        (["torch.???"], ["add base", "add top"]),
        (["--plugin", "top"], ["add top", "linear top"]),
        (["add", "--plugin", "top"], ["add top"]),
        (["--overrides"], ["linear top"]),
        (["--conflicts"], ["add base", "add top"]),
        (["nothing"], []),
    ],
)
def test_list_ops_filters(cli, filters, expected):
    rows = cli("list-ops", "--json", *filters)
    assert [f"{row['op'].rpartition('.')[2]} {row['plugin']}" for row in rows] == expected


def test_an_unknown_plugin_is_an_error(cli, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("list-ops", "--plugin", "bse")
    assert "Did you mean 'base'?" in capsys.readouterr().err


def test_list_plugins(cli):
    *table, failure, note = cli("list-plugins")
    assert table == [
        "PLUGIN  DISTRIBUTION  VERSION  STATE   PROVIDES",
        "base    fake-base     1.0      loaded  2 ops",
        "broken  fake-broken   1.0      failed  -",
        "top     fake-top      1.0      loaded  2 ops, 1 sharder",
        "",
    ]
    assert failure.startswith("broken: ImportError: no libfoo")
    assert note == "top: all is well"
    assert [row["note"] for row in cli("list-plugins", "--json")] == [None, None, "all is well"]


def test_list_sharders(cli):
    assert cli("list-sharders") == [
        "NAME  PLUGIN  DISTRIBUTION  PRIORITY  MODULES         SUMMARY",
        "rows  top     fake-top      0         Linear, Conv1D  Splits rows.",
    ]
    assert cli("list-sharders", "--json", "--plugin", "base") == []


def test_help_imports_neither_torch_nor_a_plugin(tmp_path):
    Site(tmp_path).install("slow", "import time; time.sleep(600)")
    for argv in (["--help"], ["--version"], ["run", "--help"], ["list-ops", "--help"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "shardplug", *argv],
            env={**os.environ, "PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=60,
            check=True,
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "shardplug.cli" in imported
        assert not imported & {"torch", "fake_slow", "shardplug_ops", "shardplug_shm"}
        assert "shardplug" in done.stdout


def test_a_reader_that_leaves_early_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "shardplug", "list-plugins", "--json"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True, timeout=120)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, "")
