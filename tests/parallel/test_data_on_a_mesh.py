"""Data parallelism beside another axis."""

import pytest
import torch
import torch.distributed as dist
from tests.parallel.data_helpers import assert_runs_alike, pair
from tests.sharding.helpers import assert_close, assert_same_state, built_on, chunks
from torch import nn

import shardplug
from shardplug import ShardingPlan, collectives, count_collectives, layout_of, parallelize
from shardplug_parallel import axes_of

pytestmark = pytest.mark.ranks(4)


def mlp(width=6):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3), nn.LayerNorm(3))


def test_all_ranks_take_the_first_ones_state():
    first = built_on(0, mlp)
    model = parallelize(built_on(dist.get_rank(), mlp), data=2)
    assert layout_of(model[0].weight).roles == {axes_of(model).tensor: "compute"}
    assert_same_state(model, first)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(200)))


def test_shards_from_before_the_call_are_made_equal_too():
    row, _ = collectives.grid(shardplug.group_of(), 2, 2)
    first, model = built_on(0, mlp), built_on(dist.get_rank(), mlp)
    shardplug.shard_module(model, ShardingPlan({"0.weight": chunks(0, row.ranks)}), 0, row)
    assert_same_state(parallelize(model, data=2), first)


@pytest.mark.parametrize("on_meta", [range(4), range(1, 4)], ids=["all", "all but the first"])
def test_a_model_on_the_meta_device(on_meta):
    with torch.device("meta" if dist.get_rank() in on_meta else "cpu"):
        model = built_on(dist.get_rank(), mlp)
    state = parallelize(model, data=2).state_dict()
    for name, value in state.items():
        whole = shardplug.full_tensor(value)
        assert torch.equal(whole, shardplug.group_of().broadcast(whole, 0)), name
    if 0 not in on_meta:
        assert_same_state(model, built_on(0, mlp))


def test_the_gradients_of_shards_are_bucketed_and_can_be_put_off():
    # A norm over three features magnifies float32's rounding past the tolerance.
    model, dense = pair(mlp().double(), data=2)
    batches = torch.randn(3, 5, 4, dtype=torch.float64)
    losses = [model(batch).square().sum().clone() for batch in batches]
    with count_collectives() as count:
        with model.no_sync():
            losses[0].backward()
            losses[1].backward()
        losses[2].backward()
    assert count.calls == 1

    def more(each):
        for batch in batches if each is dense else ():
            each(batch).square().sum().backward()
        with collectives.no_sync():
            each(batches[0]).square().sum().backward()
            first = each[0].weight.grad.clone()
            each(batches[1]).square().sum().backward()
            del each[0].weight.grad
            each(batches[2]).square().sum().backward()
            each[0].bias.grad = None
        return first

    assert_runs_alike(more, model, dense)


@pytest.mark.parametrize("count", [3, 60], ids=["few", "more than are in flight"])
def test_a_sum_over_two_axes(count, monkeypatch):
    row, column = collectives.grid(shardplug.group_of(), 2, 2)
    for group in (row, column):
        monkeypatch.setattr(group.transport, "overlaps", True)
    sizes = [5, 2**17, 7] * count
    parameters = nn.ParameterList(torch.zeros(size) for size in sizes[:count])
    collectives.bucket_gradients(parameters)
    used = [shardplug.replicated(x, (row, column)) for x in parameters]
    sum(x.sum() * (at + dist.get_rank()) for at, x in enumerate(used)).backward()
    for at, x in enumerate(parameters):
        assert_close(x.grad, torch.full_like(x, 4 * at + 6))
