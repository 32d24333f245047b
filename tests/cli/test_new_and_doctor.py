"""`new-plugin`'s refusals, and `doctor`. The tutorial's test installs and runs a new plugin."""

import json
import tomllib
from pathlib import Path

import pytest
from tests.plugins.conftest import site  # noqa: F401
from tests.plugins.fakes import op_source

from shardplug._plugins.commands import BUILT_IN
from shardplug.cli import main


@pytest.mark.parametrize(
    ("name", "package"),
    [("My-Ops_2", "shardplug_my_ops_2"), ("shardplug-fast", "shardplug_fast")],
)
def test_a_new_plugins_names(tmp_path, monkeypatch, name, package):
    monkeypatch.chdir(tmp_path)
    assert main(["new-plugin", name]) == 0
    project = tomllib.loads(Path(name, "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"shardplug": {name: package}}
    assert project["name"] == package.replace("_", "-")
    for path in (f"src/{package}/__init__.py", "tests/test_plugin.py"):
        compile(Path(name, path).read_text(), path, "exec")


@pytest.mark.parametrize(
    "name",
    [
        "",
        "1x",
        "a b",
        "a.b",
        "../up",
        "a/b",
        "x-",
        "é",
        "a\n",
        "class",
        "ops",
        "Shm",
        "taken",
        "link",
    ],
)
def test_a_refused_name_writes_nothing(tmp_path, monkeypatch, name):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    Path("taken").mkdir()
    Path("link").symlink_to("nowhere")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match="2"):
        main(["new-plugin", name])
    assert sorted(tmp_path.rglob("*")) == before


def test_plugins_are_kept_from_every_built_in_name(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    entries = capsys.readouterr().out.partition("COMMAND\n")[2].replace("\n" + " " * 10, " ")
    own = [line.split()[0] for line in entries.splitlines() if "added by" not in line]
    assert sorted(own) == sorted(BUILT_IN)


@pytest.mark.parametrize(("disabled", "transport"), [("", "shm"), ("shm", "gloo")])
def test_doctor_names_the_transport(site, capsys, monkeypatch, disabled, transport):  # noqa: F811
    monkeypatch.setenv("SHARDPLUG_DISABLE", disabled)
    assert main(["doctor"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {f"transport   {transport}", "self-test   passed on 2 ranks"} <= set(lines)
    assert lines[-1] == "No problems found."


def test_doctor_finds_faults(site, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SHARDPLUG_FALLBACK", "maybe")
    site.install("a", op_source("torch.cos"))
    site.install("b", op_source("torch.cos"))
    site.install("c", "raise ImportError('no libfoo')")
    site.install("d", "wrong = sharded_op(torch.relu)(lambda input: input)")
    assert main(["doctor", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["conflicts"] == [{"what": "torch.cos at priority 0", "plugins": ["a", "b"]}]
    expected = [
        "SHARDPLUG_FALLBACK must",
        "no libfoo",
        "'a' and 'b' conflict",
        "differs from dense",
    ]
    assert all(text in found for text, found in zip(expected, report["problems"], strict=True))
    assert report["self_test"] == "failed"
