"""Installed plugins: found by entry point, each apart from the others."""

import importlib
import subprocess
import sys
import threading

import pytest
import torch
from tests.plugins.fakes import call, op_source

from shardplug._plugins import discovery
from shardplug._plugins.registry import Registry
from shardplug.errors import PluginWarning
from shardplug_cli import _inventory as inventory


def served(registry, op):
    return [found.plugin for found in registry.table().implementations(op)]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (op_source("torch.sub") + "raise OSError('no driver')", r"no driver \(.*fake_b\.py:5\)"),
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        (op_source("torch.sub") + "@sharded_op(torch.cos)\ndef f(x): ...", "expects signature"),
        (None, "No module named 'fake_b'"),
    ],
)
def test_a_broken_plugin_is_named_once_and_harms_no_other(site, source, reason):
    site.install("a", op_source("torch.add"))
    site.install("b", source)
    site.install("c", op_source("torch.mul"))
    with pytest.warns(PluginWarning, match=f"(?s)skipped the plugin 'b': .*{reason}") as caught:
        found = [served(site.registry, op) for op in (torch.add, torch.sub, torch.mul)]
    assert found == [["a"], [], ["c"]]
    assert len(caught) == 1
    assert [row["state"] for row in inventory.plugins()] == ["loaded", "failed", "loaded"]


def test_the_rest_load_even_where_warnings_are_errors(site):
    site.install("a", "1 / 0")
    site.install("b", op_source("torch.add"))
    with pytest.raises(PluginWarning):
        site.registry.table()
    assert served(site.registry, torch.add) == ["b"]


def test_a_disabled_plugin_is_not_imported(site, monkeypatch):
    site.install("a", op_source("torch.add"))
    monkeypatch.setenv("SHARDPLUG_DISABLE", "a, typo")
    assert served(site.registry, torch.add) == []
    assert "fake_a" not in sys.modules
    assert [row["state"] for row in inventory.plugins()] == ["disabled"]
    assert inventory.disable_warnings() == [
        "SHARDPLUG_DISABLE names 'typo', which is not installed"
    ]


def test_discovery_in_reverse_gives_the_same_table(site, monkeypatch):
    site.install("a", "from fake_b import *\n" + op_source("torch.add", options="priority=-1"))
    site.install("b", op_source("torch.mul") + op_source("torch.Tensor.add", options="priority=1"))
    site.install("c", op_source("torch.add") + op_source("torch.mul"))
    forward, rows = site.registry.table().fingerprint, inventory.ops()
    in_order = discovery.candidates
    monkeypatch.setattr(discovery, "candidates", lambda: in_order()[::-1])
    monkeypatch.setattr("shardplug._plugins.registry.registry", reverse := Registry())
    assert reverse.table().fingerprint == forward
    assert inventory.ops() == rows


@pytest.mark.parametrize("importer", ["a", "z"])
def test_an_imported_op_counts_once_for_the_plugin_that_marked_it(site, importer):
    # A rule helper's closure says that it is from shardplug.
    site.install("m", op_source("torch.add", 7) + "op_add.__module__ = 'shardplug.rules'")
    site.install(importer, "from fake_m import op_add")
    assert served(site.registry, torch.add) == ["m"]
    assert call(site.registry, torch.add) == 7


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        "from shardplug._plugins.registry import registry; registry.table()",
        "import sys; shardplug.register_plugin(sys.modules[__name__])",
    ],
)
def test_a_plugin_may_use_shardplug_while_it_is_imported(site, use, imported_first):
    site.install("a", op_source("torch.add") + use + "\n" + op_source("torch.mul"))
    if imported_first:
        importlib.import_module("fake_a")
    assert served(site.registry, torch.add) == served(site.registry, torch.mul) == ["a"]


def test_an_installed_plugin_keeps_its_name_when_registered_by_hand(site):
    site.install("a", op_source("torch.add"))
    module = importlib.import_module("fake_a")
    assert site.registry.register(module) == "a"
    before = site.registry.table().fingerprint
    site.registry.unregister("a")
    assert served(site.registry, torch.add) == []
    assert site.registry.register(module) == "a"
    assert site.registry.table().fingerprint == before


def test_two_distributions_with_one_entry_point_name_both_load(site):
    site.install("same", op_source("torch.add"), module="fake_one")
    site.install("same", op_source("torch.mul"), module="fake_two")
    assert list(site.registry.table().fingerprint) == ["fake-one:same", "fake-two:same"]


def test_an_entry_point_may_name_an_object(site):
    source = (
        "class Ops:\n    @sharded_op(torch.sin)\n    def sin(self, input): return 5\nops = Ops()"
    )
    site.install("a", source, target="fake_a:ops")
    assert call(site.registry, torch.sin, 0) == 5


def test_a_second_thread_waits_for_discovery(site):
    site.install("a", "import time; time.sleep(0.1)\n" + op_source("torch.add"))
    answers = []
    threads = [
        threading.Thread(target=lambda: answers.append(served(site.registry, torch.add)))
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert answers == [["a"], ["a"]]


def test_importlib_metadata_is_imported_only_to_discover():
    program = """if True:
        import sys, torch, shardplug
        sys.modules.pop("importlib_metadata", None)  # in case torch has used it
        shardplug.ShardedTensor
        assert "importlib_metadata" not in sys.modules
        from shardplug._plugins import discovery
        assert discovery.candidates() and "importlib_metadata" in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
