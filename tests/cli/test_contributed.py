"""Commands that plugins add, and the API version that they ask for."""

import contextlib
import os
import subprocess
import sys
from types import ModuleType

import pytest
from tests.plugins.conftest import site  # noqa: F401
from tests.plugins.fakes import Site

from shardplug import hookspecs, read_commands
from shardplug.cli import main
from shardplug.errors import PluginError, PluginWarning
from shardplug_cli import _inventory as inventory

GREET = """
import shardplug
shardplug.require_api("1.0")
@shardplug.hookimpl
def shardplug_commands(commands):
    parser = commands.add_parser("greet")
    parser.add_argument("name")
    parser.add_argument("--version", action="store_true")
    parser.set_defaults(command=lambda options: print("hello", options.name) or len(options.name))
"""
both_ways = pytest.mark.parametrize("announced", [(), ("greet",)])


def test_an_announced_command_imports_only_its_own_module(tmp_path):
    Site(tmp_path).install("slow", "import time; time.sleep(600)")
    Site(tmp_path).install("a", None, commands=["greet"])
    (tmp_path / "fake_a.py").write_text(GREET + "print('fake_a was imported')")
    for argv, status, text in [(["--help"], 0, "plugin 'a'"), (["greet", "you"], 3, "hello you")]:
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "shardplug", *argv],
            env={**os.environ, "PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (done.returncode, text in done.stdout) == (status, True)
        assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert ("fake_a was imported" in done.stderr) == (argv[0] == "greet")


@both_ways
def test_a_command_runs_with_its_own_options(site, capsys, announced):  # noqa: F811
    site.install("a", GREET, commands=announced)
    assert main(["greet", "me", "--version"]) == 2
    assert capsys.readouterr().out == "hello me\n"
    with pytest.raises(SystemExit, match="2"):
        main(["gret"])
    assert "Did you mean 'greet'?" in capsys.readouterr().err


@both_ways
def test_two_plugins_with_one_command(site, capsys, monkeypatch, announced):  # noqa: F811
    site.install("a", GREET, commands=announced)
    site.install("b", GREET, commands=announced)
    with pytest.raises(SystemExit, match="2"):
        main(["greet", "me"])
    assert "b' each add the command 'greet'" in capsys.readouterr().err
    if announced:
        monkeypatch.setenv("SHARDPLUG_DISABLE", "b")
        assert main(["greet", "me"]) == 2


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(commands):", "(cli):", r"expects signature \(commands\), but found \(cli\)"),
        ('"greet"', '"run"', "'run' is one of shardplug's own"),
        ('"greet"', '"-g"', "unlike '-g'"),
        ("command=", "func=", "needs set_defaults"),
        ("lambda options", "lambda", "needs set_defaults"),
        ("parser.set_defaults", "yield parser.set_defaults", "return nothing"),
        ("@shardplug.hookimpl", "", "@hookimpl"),
        ('"name")', "name)", "NameError"),
        ('"1.0"', '"1.9"', "needs version 1.9 of the plugin API, .* has 1.1. Upgrade shardplug"),
        ('"1.0")', '"2"); shardplug.new_name', "needs version 2 of"),
        ('"1.0"', '"0.9"', "Upgrade the plugin"),
        ('"1.0"', "1.0", "is a string such as"),
    ],
)
def test_a_fault_is_named(site, old, new, reason):  # noqa: F811
    site.install("a", GREET.replace(old, new), commands=["greet"])
    with pytest.raises(SystemExit, match=reason):
        main(["greet", "me"])
    with pytest.warns(PluginWarning, match=f"(?s){reason}"):
        assert [row["state"] for row in inventory.plugins()] == ["failed"]


def test_a_later_minor_version_serves_older_plugins(site, monkeypatch):  # noqa: F811
    monkeypatch.setattr(hookspecs, "API_VERSION", "1.10")
    site.install("a", GREET.replace('"1.0"', '"1.9"'))
    assert [row["state"] for row in inventory.plugins()] == ["loaded"]


def test_a_commands_own_broken_pipe_is_no_success(site):  # noqa: F811
    sender = "import socket\ndef print(*words):\n    ours, theirs = socket.socketpair()\n"
    sender += "    with ours:\n        theirs.close()\n        ours.send(b'x')\n"
    site.install("a", GREET + sender)
    with pytest.raises(BrokenPipeError):
        main(["greet", "me"])


@pytest.mark.parametrize(
    ("argv", "buffering", "status"), [(["greet", "you"], -1, 3), (["check", "a"], 1, 1)]
)
def test_a_reader_that_leaves_does_not_hide_a_failure(site, capfd, argv, buffering, status):  # noqa: F811
    site.install("a", GREET)
    reading, writing = os.pipe()
    os.dup2(writing, 1)  # capfd puts it back
    os.close(reading)
    os.close(writing)
    with open(1, "w", buffering, closefd=False) as out, contextlib.redirect_stdout(out):
        assert main(argv) == status


def test_commands_can_be_read_without_registering_the_plugin():
    plugin = ModuleType("greeter")
    exec(GREET, vars(plugin))
    assert read_commands(plugin)["greet"].parse_args(["you"]).name == "you"
    exec(GREET.replace('"greet"', '"run"'), vars(plugin))
    with pytest.raises(PluginError, match="'run' is one of shardplug's own"):
        read_commands(plugin)
