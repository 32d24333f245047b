"""Plugins as sharded tensors meet them."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from tests.plugins.fakes import answering

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, sharded_op
from shardplug.errors import MismatchError, PluginConflictError


class Special(ChunkShardingSpec):
    pass


def ones(spec=ChunkShardingSpec):
    return shardplug.shard_tensor(torch.ones(4), spec(0, range(dist.get_world_size())))


@pytest.mark.ranks(2)
def test_a_plugin_takes_an_op_over_and_gives_it_back():
    x = ones()
    assert shardplug.full_tensor(x + 1).tolist() == [2] * 4
    name = shardplug.register_plugin(answering("taken", torch.add))
    assert [x + 1, 1 + x, x.add(1), torch.add(x, 1)] == ["taken"] * 4
    shardplug.unregister_plugin(name)
    assert shardplug.full_tensor(x + 1).tolist() == [2] * 4


@pytest.mark.ranks(2)
def test_a_call_passes_down_by_spec_and_by_not_implemented():
    @sharded_op(torch.add, spec=Special)
    def add(input, other, *, alpha=1):
        return "special" if other == 7 else NotImplemented

    shardplug.register_plugin(add)
    assert ones(Special) + 7 == "special"
    assert shardplug.full_tensor(ones(Special) + 1).tolist() == [2] * 4
    assert shardplug.full_tensor(ones() + 7).tolist() == [8] * 4


@pytest.mark.ranks(2)
def test_a_conflict_raises_on_every_rank():
    for name in ("b", "a") if dist.get_rank() else ("a", "b"):
        shardplug.register_plugin(answering(name, torch.sin), name)
    with pytest.raises(PluginConflictError, match="'a' and 'b'"):
        ones().sin()
    assert shardplug.full_tensor(ones()).tolist() == [1] * 4


@pytest.mark.ranks(2)
def test_ranks_with_different_plugins_refuse_to_shard():
    shardplug.group_of()
    if dist.get_rank():
        shardplug.register_plugin(answering(0, torch.sin), "lone")
    plan = ShardingPlan({"weight": ChunkShardingSpec(0, [0, 1])})
    with pytest.raises(MismatchError, match="the plugin 'lone'"):
        shardplug.shard_module(torch.nn.Linear(2, 2), plan)


@pytest.mark.ranks(2)
def test_a_plugins_fallback_serves_what_nothing_implements():
    def fallback(func, args, kwargs, process_group):
        return shardplug.op_name(func), kwargs, process_group

    shardplug.register_plugin(
        SimpleNamespace(shardplug_fallback=shardplug.hookimpl(lambda: fallback))
    )
    assert torch.histc(ones(), bins=2) == ("torch.histc", {"bins": 2}, dist.group.WORLD)
