"""Our tensors in `torch.distributed.checkpoint`."""

import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tests.checkpoint.helpers import cut, replicas, same
from tests.sharding.helpers import chunks
from torch import nn

import shardplug
from shardplug.testing import sample_specs


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shape", [(5, 4), (), (0, 2)])
def test_every_layout_saves_and_loads_as_another(shape, tmp_path):
    import torch.distributed.checkpoint as dcp

    x, specs = torch.randn(shape), sample_specs(shape)
    dcp.save({name: cut(x, spec) for name, spec in specs.items()}, checkpoint_id=tmp_path)
    others = zip(specs, reversed(specs.values()), strict=True)
    sharded = {name: shardplug.zeros(spec, shape) for name, spec in others}
    for state in (sharded, {name: torch.zeros(shape) for name in specs}):
        dcp.load(state, checkpoint_id=tmp_path)
        assert all(same(y, x) for y in state.values())


@pytest.mark.ranks(3)
def test_a_dtensor_models_checkpoint_opens_and_the_reverse(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh, dense = init_device_mesh("cpu", (3,)), nn.Linear(5, 4).state_dict()
    theirs = {key: distribute_tensor(x, mesh, [Shard(0)]) for key, x in dense.items()}
    dcp.save(theirs, checkpoint_id=tmp_path / "theirs")
    model = shardplug.shard_module(nn.Linear(5, 4), shardplug.ShardingPlan({"weight": chunks(1)}))
    dcp.load({"weight": model.weight, "bias": model.bias}, checkpoint_id=tmp_path / "theirs")
    assert same(model.weight, dense["weight"])
    with pytest.raises(FileNotFoundError, match=r"torch\.distributed\.checkpoint"):
        shardplug.load({}, tmp_path / "theirs")

    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "ours")
    blank = {key: torch.zeros_like(x) for key, x in theirs.items()}
    dcp.load(blank, checkpoint_id=tmp_path / "ours")
    assert all(torch.equal(blank[key].full_tensor(), x) for key, x in dense.items())


@pytest.mark.ranks(3)
def test_an_asynchronous_save_has_the_values_from_when_it_began(tmp_path):
    import torch.distributed.checkpoint as dcp

    dense = torch.randn(5, 4)
    state = {name: cut(dense, spec) for name, spec in sample_specs(dense.shape).items()}
    state["sum"] = shardplug.PartialTensor.from_local(dense * (dist.get_rank() == 1))
    future = dcp.async_save(state, checkpoint_id=tmp_path)
    for x in state.values():
        x.zero_()
    future.result()
    state["sum"] = torch.zeros(5, 4)
    dcp.load(state, checkpoint_id=tmp_path)
    assert all(same(x, dense) for x in state.values())


@pytest.mark.ranks(3)
def test_a_pending_sum_is_saved_and_loaded_as_its_value(tmp_path):
    import torch.distributed.checkpoint as dcp

    dense = torch.arange(6.0).view(3, 2)
    dcp.save({"x": shardplug.PartialTensor.from_local(dense.clone())}, checkpoint_id=tmp_path)
    for x in (torch.ones(3, 2), shardplug.PartialTensor.from_local(torch.ones(3, 2))):
        dcp.load({"x": x}, checkpoint_id=tmp_path)
        assert same(x, 3 * dense)


@pytest.mark.ranks(4)
def test_replicas_in_subgroups(tmp_path):
    import torch.distributed.checkpoint as dcp

    (pair, ranks), x = replicas(), torch.randn(5, 4)
    dcp.save({"x": cut(x, chunks(0, ranks), pair)}, checkpoint_id=tmp_path)
    state = {"x": shardplug.zeros(chunks(1), 5, 4)}
    dcp.load(state, checkpoint_id=tmp_path)
    assert same(state["x"], x)


@pytest.mark.ranks(3)
def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    warnings.filterwarnings("ignore", "Please use DTensor")
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs" / "interop.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert same(names["state"]["x"], torch.arange(12.0).view(4, 3))
