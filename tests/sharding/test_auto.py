"""auto_plan, with sharders made for the test."""

import pytest
import torch
from torch import nn

import shardplug
from shardplug import ShardingPlan, auto_plan
from shardplug.errors import PlanError


class Table(nn.Module):
    def __init__(self, rows=10):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(rows, 4))


class Rows(shardplug.Sharder):
    name = "test-rows"
    module_types = (Table,)

    def propose(self, module, budget):
        shape = module.weight.shape
        return ShardingPlan({"weight": budget.spec(shape, 0, budget.deal(shape[0], 16))})

    def shard(self, module):
        return module


class Own(Rows):
    """Places the table itself, and doubles it with optimizer state."""

    name = "test-own"
    priority = 1
    rank_local = True

    def propose(self, module, budget):
        self.budget = budget
        return ShardingPlan({"": self}, bytes_per_rank=[320] + [0] * (len(budget.ranks) - 1))


class Plugin:
    def __init__(self, *sharders):
        self.sharders = sharders

    @shardplug.hookimpl
    def shardplug_sharders(self):
        return self.sharders


@pytest.fixture
def install():
    names = []
    yield lambda *sharders: names.append(shardplug.register_plugin(Plugin(*sharders)))
    for name in names:
        shardplug.unregister_plugin(name)


def test_it_plans_with_no_ranks_and_says_what_stays_whole(install):
    install(Rows)
    started = torch.distributed.is_initialized()
    plan = auto_plan(nn.Sequential(Table(), nn.LayerNorm(2, bias=False)), world_size=2)
    assert torch.distributed.is_initialized() == started
    assert str(plan).splitlines() == [
        "0.weight     dim 0: 5 on rank:0, 5 on rank:1",
        "1.weight     replicated: no sharder splits it",
        "(each rank)  88 bytes, 88 bytes",
    ]


def test_unequal_cuts_take_turns(install):
    install(Rows)
    plan = auto_plan(nn.Sequential(*(Table(4) for _ in range(3))), world_size=3)
    assert plan.bytes_per_rank == [64, 64, 64]


def test_a_tied_tensor_is_planned_and_counted_once(install):
    install(Rows)
    model = nn.Sequential(Table(3), Table(3))
    model[1].weight = model[0].weight
    plan = auto_plan(model, world_size=2)
    assert (list(plan.plan), plan.bytes_per_rank) == (["0.weight"], [32, 16])


def test_a_planned_module_is_not_offered_again_for_its_buffers(install):
    class Never(Rows):
        name = "test-unwanted"

        def propose(self, module, budget):
            raise AssertionError

    install(Rows, Never)
    table = Table()
    table.register_buffer("count", torch.zeros(1))
    assert auto_plan(table, world_size=2).bytes_per_rank == [84, 84]


def test_a_limit_that_cannot_be_met(install):
    install(Rows)
    assert auto_plan(Table(), world_size=2, memory_per_rank=100).bytes_per_rank == [80, 80]
    with pytest.raises(PlanError, match=r"needs 80 bytes, which is 30 bytes too much.*4 ranks"):
        auto_plan(Table(), world_size=2, memory_per_rank=50)
    with pytest.raises(PlanError, match="More ranks would not help"):
        auto_plan(Table(), world_size=2, memory_per_rank=15)


def test_a_rank_local_sharder_gets_the_limit_and_keeps_the_others_out(install):
    class Norms(Rows):
        name = "test-norms"
        module_types = (nn.LayerNorm,)

    install(Rows, Own, Norms)
    model = nn.Sequential(Table(), nn.LayerNorm(2, bias=False))
    plan = auto_plan(model, world_size=2, memory_per_rank=400)
    assert list(plan.plan) == ["0"]
    assert (plan.plan["0"].budget.memory_per_rank, plan.plan["0"].budget.used[0]) == (400, 8)
    assert plan.bytes_per_rank == [328, 8]
    assert plan.notes == {"1.weight": "each rank has a batch of its own"}
    with pytest.raises(PlanError, match="Wrap it in a parent"):
        auto_plan(Table(), world_size=2)


def test_a_sharder_with_only_module_types_is_picked(install):
    class Bare(shardplug.Sharder):
        name = "test-bare"
        module_types = (Table,)

        def shard(self, module):
            return module

    install(Bare)
    plan = auto_plan(nn.Sequential(Table()), world_size=2)
    assert (plan.plan, plan.bytes_per_rank) == ({"0": "test-bare"}, [160, 160])


@pytest.mark.parametrize(
    "options",
    [{"world_size": 0}, {"world_size": 1.5}, {"world_size": True}, {"memory_per_rank": "1GB"}],
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be a positive whole"):
        auto_plan(Table(), **options)


@pytest.mark.ranks(3)
def test_a_subgroup_gets_its_own_ranks():
    shardplug.register_plugin(Plugin(Rows))
    group = torch.distributed.new_group([1, 2])
    if torch.distributed.get_rank():
        model = Table()
        shardplug.shard_module(model, auto_plan(model, group), process_group=group)
        assert model.weight.local_tensor().shape == (5, 4)
        again = auto_plan(model, group)
        assert (again.plan, again.bytes_per_rank) == ({}, [80, 80])
