"""On an accelerator, the host reads a check's result late. Here the CPU is treated as one."""

import subprocess
import sys

import pytest
import torch
from tests.drift.helpers import batch, block, rank, split
from torch import nn

import shardplug
from shardplug._drift import checks
from shardplug.errors import MismatchError


def late(monkeypatch):
    """A model that is past its first calls, and the list of the host's waits from now on."""
    waits = []
    monkeypatch.setattr(checks, "_is_asynchronous", lambda device: True)
    monkeypatch.setattr(checks, "_queued", lambda device: lambda: waits.append(device))
    model = split(block())
    for _ in range(40):
        model(batch(0))
    checks.read_all()
    waits.clear()
    return model, waits


@pytest.mark.ranks(2)
@pytest.mark.parametrize("then", ["call", "step", "state_dict", "save"])
def test_drift_is_reported_by_the_next_call_step_or_save(monkeypatch, tmp_path, then):
    model, waits = late(monkeypatch)
    model(batch(rank()))
    assert waits == []
    with pytest.raises(MismatchError, match="drifted apart"):
        {
            "call": lambda: model(batch(0)),
            "step": torch.optim.SGD(model.parameters()).step,
            "state_dict": model.state_dict,
            "save": lambda: shardplug.save({}, tmp_path / "checkpoint"),
        }[then]()
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.ranks(2)
def test_a_late_parameter_is_reported_before_it_is_trained(monkeypatch):
    model, _ = late(monkeypatch)
    model[1].scale = nn.Parameter(batch(rank()))
    model(batch(0))
    with pytest.raises(MismatchError, match=r"'1\.scale'"):
        torch.optim.SGD(model.parameters()).step()


AT_EXIT = """
import os, torch, shardplug
from shardplug._drift import checks
checks._is_asynchronous, checks._queued = lambda device: True, lambda device: lambda: None
x = shardplug.ones(shardplug.ChunkShardingSpec(0, [0, 1]), 4)
x * torch.full((4,), float(os.environ["RANK"]))
print("the end")
"""


def test_drift_that_is_unread_at_exit_fails_the_job(tmp_path):
    (script := tmp_path / "script.py").write_text(AT_EXIT)
    run = [sys.executable, "-m", "shardplug", "run", "-n", "2", script]
    done = subprocess.run(run, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "the end" in done.stdout and "drifted apart" in done.stderr
