"""`op_table()`, as a tool outside the core would use it."""

import dataclasses

import pytest
import torch
from tests.plugins.fakes import answering, op_source

import shardplug
from shardplug.errors import PluginWarning


def test_it_says_who_serves_what():
    table = shardplug.op_table()
    (add,) = table.implementations(torch.Tensor.__add__)
    assert (add.name, add.plugin, add.spec, add.priority) == ("torch.add", "ops", None, -100)
    assert add.module.startswith("shardplug_ops") and ".py:" in add.source
    assert torch.add in add.spellings
    assert table.implementations(print) == ()
    assert table.plugins["ops"].bundled and table.fallback is table.plugins["ops"].fallback
    assert list(table.hooks("shardplug_save")) == ["checkpoint"]
    assert all(table.sharder(kind.name) is kind for kind in table.sharders)


def test_it_lists_the_plugins_that_did_not_load(site, monkeypatch):
    site.install("good", op_source("torch.add"))
    site.install("broken", "1 / 0")
    site.install("off", op_source("torch.mul"))
    monkeypatch.setenv("SHARDPLUG_DISABLE", "off")
    with pytest.warns(PluginWarning):
        table = shardplug.op_table()
    states = {name: plugin.state for name, plugin in table.plugins.items()}
    assert states == {"broken": "failed", "good": "loaded", "off": "disabled"}
    assert "ZeroDivisionError" in table.plugins["broken"].error
    assert table.plugins["off"].entry_point.value == "fake_off"
    assert [each.name for each in table.all_implementations] == ["torch.add"]
    assert list(table.fingerprint) == ["good"]


def test_it_is_a_snapshot_that_lasts_until_the_plugins_change(registry):
    before = shardplug.op_table()
    assert shardplug.op_table() is before
    shardplug.register_plugin(answering(0, torch.add), "new")
    assert list(shardplug.op_table().plugins) == ["new"]
    assert not before.plugins and not before.implementations(torch.add)


def test_it_cannot_be_changed():
    table = shardplug.op_table()
    plugin = table.plugins["ops"]
    for value, name in ((table, "fallback"), (plugin, "name"), (plugin.implementations[0], "call")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, name, None)
    mappings = table.plugins, table.sharders, table.fingerprint, plugin.hooks, plugin.commands
    for mapping in mappings:
        with pytest.raises(TypeError):
            mapping["x"] = None
    table.hooks("shardplug_save").clear()
    assert table.hooks("shardplug_save")
