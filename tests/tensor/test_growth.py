"""What a long run keeps: bounded caches, and nothing of a process group that was destroyed."""

import gc
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, Split, from_local, full_tensor
from shardplug._layout import caches
from shardplug.errors import CollectiveError
from shardplug.testing import RankPool


def live_runs():
    """How many runs all layouts have. They are freed without the garbage collector's help."""
    return sum(len(x.owners) for x in list(Split._pool.values()) if isinstance(x, Split))


@pytest.mark.ranks(2)
def test_appending_keeps_few_of_the_old_layouts(monkeypatch):
    monkeypatch.setattr(caches, "LIMIT", 2**20)
    gc.collect()
    before, most, rank = live_runs(), 0, dist.get_rank()
    seen = from_local(torch.ones(0), 0)
    for turn in range(300):
        seen = torch.cat([seen, from_local(torch.full((2,), 2.0 * turn + rank), 0)])
        (seen[1:] * 2).view(-1, 1).stride()
        most = max(most, live_runs() - before)
    assert seen.tolist() == [n for n in range(600) for _ in range(2)]
    assert 600 < most < 2**20 / 128 + 3 * 600  # all 300 layouts would have 90,000


@pytest.mark.ranks(2, 3)
def test_a_tensor_of_very_many_runs_is_cut_anew():
    ranks = shardplug.group_of().ranks
    dense = torch.randn(2100, requires_grad=True)
    x = shardplug.shard_tensor(dense, ChunkShardingSpec(0, ranks * (2100 // len(ranks))))
    joined = torch.cat([x, x * 2])
    assert len(shardplug.layout_of(joined).split.owners) == len(ranks)
    assert torch.equal(full_tensor(joined), torch.cat([dense, dense * 2]))
    (joined * torch.arange(4200)).sum().backward()
    assert torch.equal(full_tensor(x.grad), 3 * torch.arange(2100.0) + 4200)


@pytest.mark.ranks(2)
def test_ranks_may_empty_their_caches_at_different_times(monkeypatch):
    monkeypatch.setattr(caches, "LIMIT", 5000 if dist.get_rank() else caches.LIMIT)
    dense = nn.Sequential(nn.Linear(4, 5), nn.Softmax(-1), nn.Linear(5, 4))
    model = nn.Sequential(nn.Linear(4, 5), nn.Softmax(-1), nn.Linear(5, 4))
    model.load_state_dict(dense.state_dict())
    shardplug.shard_module(model, ShardingPlan({"0.*": ChunkShardingSpec(0, [0, 1])}))
    for rows in [1, 2, 3] * 8:
        x = torch.randn(rows, 4)
        for each in (dense, model):
            each(x).pow(2).sum().backward()
    torch.testing.assert_close(full_tensor(model[0].weight.grad), dense[0].weight.grad)


@pytest.mark.ranks(2)
def test_a_loop_that_repeats_itself_is_charged_nothing():
    x = shardplug.ones(ChunkShardingSpec(0, [0, 1]), 5, 4)
    caches.clear()
    charged = []
    for _ in range(6):
        torch.cat([(x * 2).t()[1:], x.t()]).reshape(-1).softmax(0).sum()
        charged.append(caches._charged)
    assert 0 < charged[2] == charged[-1]


def use_and_destroy_groups():
    def held():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def use(process_group):
        model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4))
        plan = shardplug.auto_plan(model, process_group)
        shardplug.shard_module(model, plan, process_group=process_group)
        model(torch.ones(2, 4, requires_grad=True)).sum().backward()
        return model[0].weight.detach()[1:].t()

    counts, groups = [], []
    for _ in range(11):
        process_group = dist.new_group()
        x = use(process_group)
        groups.append(weakref.ref(shardplug.group_of(process_group)))
        dist.barrier()
        dist.destroy_process_group(process_group)
        del process_group
        gc.collect()
        counts.append(held())
    assert counts[-1] <= counts[0] and counts[-1][1] <= counts[0][1]
    assert [group() is not None for group in groups] == [False] * 10 + [True]
    # The last group's tensor has outlived it, and can still do what takes no other rank.
    assert (x.double() * torch.ones(5)).local_tensor().dtype is torch.float64
    with pytest.raises(CollectiveError, match="destroyed"):
        full_tensor(x)
    with pytest.raises(CollectiveError, match="destroyed"):
        x.process_group  # noqa: B018


@pytest.mark.parametrize("disabled", ["", "shm"])
def test_destroyed_groups_leave_nothing(disabled):
    with RankPool(2, env={"SHARDPLUG_DISABLE": disabled}) as pool:
        pool.run(use_and_destroy_groups)
