"""On an accelerator, the host reads a check's result late, and never empties the queue for it."""

import subprocess
import sys

import pytest
import torch
from tests.drift.helpers import batch, block, rank, split
from tests.sharding.helpers import chunks
from torch import nn

import shardplug
from shardplug.errors import MismatchError
from shardplug.testing import sim

on_a_device = pytest.mark.ranks(2, device="sim")


def warm_model():
    """A model that is past the first uses of its ops, which are all checked."""
    model = split(block().to("sim"))
    for _ in range(5):
        model(batch(0).to("sim"))
    model.state_dict()
    return model


@on_a_device
@pytest.mark.parametrize("then", ["call", "step", "state_dict", "save"])
def test_drift_is_reported_by_the_next_call_step_or_save(tmp_path, then):
    model, same, own = warm_model(), batch(0).to("sim"), batch(rank()).to("sim")
    with sim.record() as seen:
        model(own)
    assert seen.waits == []
    with pytest.raises(MismatchError, match="drifted apart"):
        {
            "call": lambda: model(same),
            "step": torch.optim.SGD(model.parameters()).step,
            "state_dict": model.state_dict,
            "save": lambda: shardplug.save({}, tmp_path / "checkpoint"),
        }[then]()
    assert not (tmp_path / "checkpoint").exists()
    model(same)
    model.state_dict()  # the fault is reported only once


@on_a_device
def test_targets_that_differ_are_reported_before_a_weight_changes():
    model = warm_model()
    before = model[0].weight.tolist()
    (model(batch(0).to("sim")) * batch(rank()).to("sim")).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(MismatchError, match="the start of a backward pass"):
        torch.optim.SGD(model.parameters()).step()
    assert model[0].weight.tolist() == before


@on_a_device
def test_a_step_does_not_wait_for_a_check_that_follows_backward():
    model, own = warm_model(), torch.full((), float(rank()), device="sim")
    optimizer = torch.optim.SGD(model.parameters())
    model(batch(0).to("sim")).sum().backward()
    model[0].weight.grad.mul_(own)
    for change in (torch.Tensor.add_, torch.Tensor.sub_, torch.Tensor.add_):
        change(model[0].weight.grad, own)
    optimizer.step()
    with pytest.raises(MismatchError, match="mul"):
        model(batch(0).to("sim"))


@on_a_device
def test_a_late_parameter_is_reported_before_it_is_trained():
    model = warm_model()
    model[1].scale = nn.Parameter(batch(rank()).to("sim"))
    model(batch(0).to("sim"))
    with pytest.raises(MismatchError, match=r"'1\.scale'"):
        torch.optim.SGD(model.parameters()).step()


@on_a_device
@pytest.mark.parametrize("other", [[3, 1, 2], [1, 2, 4], [1, 2, 3, 0]])
def test_indices_are_compared_at_every_use(other):
    x = shardplug.shard_tensor(torch.ones(5, 2, device="sim"), chunks(0))
    same = torch.tensor([1, 2, 3], device="sim")
    for _ in range(9):
        x[:, None].expand(5, 5, 2)[:, same]
    with sim.record() as seen:
        x[:, None].expand(5, 5, 2)[:, torch.tensor(other, device="sim") if rank() else same]
        x[:, None].expand(5, 5, 2)[:, same]
    assert seen.collectives == []  # so no check was due
    x * torch.ones(2, device="sim")
    with pytest.raises(MismatchError, match="indices or ids that differ between ranks 0 and 1"):
        shardplug.group_of().spot_checks.read()


AT_EXIT = """
import os, torch, shardplug
from shardplug.testing import sim
sim.install()
torch.distributed.init_process_group("cpu:gloo,sim:simccl")
x = shardplug.ones(shardplug.ChunkShardingSpec(0, ["rank:0/sim", "rank:1/sim"]), 4)
x * torch.full((4,), float(os.environ["RANK"]), device="sim")
print("the end")
"""


def test_drift_that_is_unread_at_exit_fails_the_job(tmp_path):
    (script := tmp_path / "script.py").write_text(AT_EXIT)
    run = [sys.executable, "-m", "shardplug", "run", "-n", "2", script]
    done = subprocess.run(run, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "the end" in done.stdout and "drifted apart" in done.stderr
