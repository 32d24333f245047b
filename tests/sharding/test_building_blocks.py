"""The public calls that `shard_module` is built on, as another sharder would use them."""

import pytest
import torch
import torch.distributed as dist
from tests.sharding.helpers import chunks
from torch import nn

import shardplug
from shardplug import ChunkShardingSpec, Layout, check_shardable
from shardplug.errors import MismatchError


def test_special_kind_names_what_cannot_be_sharded():
    assert shardplug.special_kind(nn.Parameter(torch.ones(2))) is None
    assert shardplug.special_kind(torch.ones(2).to_sparse()) == "a torch.sparse_coo tensor"


def test_rank_local_modules_has_children_only_under_their_marked_parents():
    shared = nn.ReLU()
    root = nn.ModuleDict({"marked": nn.Sequential(shared), "outside": shared})
    assert shardplug.rank_local_modules(root) == {}
    root["marked"].rank_local = True
    assert shardplug.rank_local_modules(root) == {"marked": root["marked"], "marked.0": shared}


@pytest.mark.ranks(2)
def test_check_shardable_refuses_what_replacing_would_break():
    layer = nn.Linear(2, 2)
    check_shardable(layer.weight, "weight")
    layer.weight.register_hook(print)
    with pytest.raises(ValueError, match="cannot shard 'weight': it would lose its gradient hooks"):
        check_shardable(layer.weight, "weight")
    with pytest.raises(ValueError, match="only dense tensors"):
        check_shardable(torch.ones(2).to_sparse(), "table")
    sharded = shardplug.ones(chunks(0), 2)
    check_shardable(sharded, "table")
    with pytest.raises(ValueError, match="another process group"):
        check_shardable(sharded, "table", dist.new_group())
    wrapper = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="DistributedDataParallel holds it"):
        check_shardable(wrapper.module.bias, "bias")


@pytest.mark.ranks(2)
def test_local_device_follows_the_spec_unless_there_is_no_data():
    group, cpu, meta, cuda = shardplug.group_of(), *map(torch.device, ["cpu", "meta", "cuda"])
    placed = Layout.of(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), [4], group)
    assert (placed.local_device(cuda), placed.local_device(meta)) == (cpu, meta)
    assert Layout.of(chunks(0), [4], group).local_device(cuda) == cuda


@pytest.mark.ranks(2)
def test_broadcast_rng_state_makes_all_ranks_draw_the_sources_numbers():
    torch.manual_seed(dist.get_rank())
    shardplug.group_of().broadcast_rng_state(1, torch.device("cpu"))
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(1)))


@pytest.mark.ranks(2)
def test_reshard_takes_a_layout_without_comparing_it():
    dense = torch.arange(12.0).view(4, 3).requires_grad_()
    layout = Layout.of(chunks(1), dense.shape, shardplug.group_of())
    with shardplug.count_collectives() as count:
        x = shardplug.reshard(dense, layout)
    assert (count.calls, count.checks) == (0, 0)
    assert shardplug.layout_of(x) is layout
    x.square().sum().backward()
    assert torch.equal(dense.grad, 2 * dense)
    with pytest.raises(ValueError, match=r"shape \[3, 4\] does not fit"):
        shardplug.reshard(dense.T, layout)


@pytest.mark.ranks(2)
def test_a_watched_module_has_its_new_parameters_compared():
    layer = nn.Linear(2, 2, bias=False)
    layer.weight = nn.Parameter(shardplug.ones(chunks(0), 2, 2))
    shardplug.group_of().spot_checks.watch(layer, exempt=["own"])
    layer.own = nn.Parameter(torch.tensor(float(dist.get_rank())))
    layer(torch.ones(2))
    layer.late = nn.Parameter(torch.tensor(float(dist.get_rank())))
    with pytest.raises(MismatchError, match="'late' came after sharding"):
        layer(torch.ones(2))
