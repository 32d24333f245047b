"""The SHARDPLUG_ variables, as people type them."""

import pytest
import torch.distributed as dist
from tests.plugins.fakes import op_source

import shardplug
from shardplug import settings
from shardplug._plugins.settings_check import setting_faults


@pytest.mark.parametrize(
    "text", ["MY-OPS,B", "my_ops b", " shardplug-my-ops; shardplug_b,", '"my-ops", "b"']
)
def test_any_spelling_disables_a_plugin(site, monkeypatch, text):
    for name in ("my-ops", "b", "c"):
        site.install(name, op_source("torch.add"), module=f"fake_{name[0]}")
    monkeypatch.setenv("SHARDPLUG_DISABLE", text)
    assert list(site.registry.table().fingerprint) == ["c"]
    assert list(setting_faults()) == []


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("SHARDPLUG_DISABLE", "shmem", "'shmem', which is not installed. The plugins are .*shm"),
        ("SHARDPLUG_DISABLED", "shm", r"has no effect. Did you mean SHARDPLUG_DISABLE\?"),
        ("shardplug_timeout", "5", r"has no effect. Did you mean SHARDPLUG_TIMEOUT\?"),
        ("SHARDPLUG_FALLBACK", "raise", "must be 'warn' or 'error', not 'raise'"),
        ("SHARDPLUG_GATHER_LIMIT", "2GB", "must be a positive number of bytes, not '2GB'"),
    ],
)
def test_a_setting_that_will_not_work_warns_at_first_use(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    monkeypatch.setenv("SHARDPLUG_MY_PLUGINS_OWN", "1")
    process_group = dist.new_group()
    with pytest.warns(UserWarning, match=message) as caught:
        shardplug.group_of(process_group)
    assert len(caught) == 1


def test_a_tool_can_ask_what_is_disabled(monkeypatch):
    monkeypatch.setenv("SHARDPLUG_DISABLE", "My_Ops typo")
    assert settings.is_disabled("my-ops") and settings.is_disabled("some-wheel:my-ops")
    assert not settings.is_disabled("ops")
    assert settings.unknown_disabled(["my-ops", "ops"]) == ["typo"]
