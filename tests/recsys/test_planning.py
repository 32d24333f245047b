import random
import re

import pytest
import torch
import torch.distributed as dist
from tests.recsys.helpers import (
    KINDS,
    RULES,
    assert_close,
    mixed,
    options_for,
    random_batch,
    sharded,
)
from torch import nn

import shardplug
from shardplug import ShardedTensor, auto_plan, shard_module
from shardplug.errors import MismatchError, PlanError
from shardplug_recsys import EmbeddingBagCollection, EmbeddingBagSharder


def of_shapes(*shapes, **options):
    return EmbeddingBagCollection(
        {f"t{i}": nn.EmbeddingBag(*s, device="meta", **options) for i, s in enumerate(shapes)}
    )


def held(tensors):
    return sum((x.local_tensor() if isinstance(x, ShardedTensor) else x).nbytes for x in tensors)


@pytest.mark.ranks(2)
def test_160_bytes_in_100_a_rank_and_then_50():
    dense = EmbeddingBagCollection({"t": nn.EmbeddingBag(10, 4)})
    tables = sharded(dense, memory_per_rank=100)
    assert tables.plan.bytes_per_rank == [80, 80]
    assert held(tables.parameters()) == 80
    with pytest.raises(PlanError, match=r"30 bytes short on the fullest.* Allow 80 bytes"):
        sharded(dense, memory_per_rank=50)
    model = nn.Sequential(dense)
    assert auto_plan(model, memory_per_rank=100).bytes_per_rank == [80, 80]
    with pytest.raises(PlanError, match="30 bytes too much"):
        auto_plan(model, memory_per_rank=50)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rule", RULES)
def test_the_plan_counts_what_a_rank_then_holds(rule):
    for placement in (None, *KINDS):
        tables = sharded(mixed(), placement=placement, **options_for(rule))
        states = tables.optimizer.state.values() if rule else []
        tensors = [*tables.parameters(), *(state["sum"] for state in states)]
        assert held(tensors) == tables.plan.bytes_per_rank[dist.get_rank()]


def test_work_and_memory_are_balanced():
    def placement(tables, ranks=2, **options):
        return list(EmbeddingBagSharder(**options).plan(tables, ranks).placement.values())

    same = (500_000, 64)
    assert placement(of_shapes(*[same] * 4)) == [0, 1, 0, 1]
    assert placement(of_shapes(*[same] * 3)) == [0, 1, "column_wise"]
    assert placement(of_shapes(*[same] * 3), optimizer="rowwise_adagrad", lr=1)[2] == (250_000,) * 2
    small = of_shapes(*[(100, 8)] * 4)
    assert placement(small, bag_lengths={"t0": 5}) == [0, 1, 1, 1]
    assert placement(small, bag_lengths={"t3": 100})[3] == (50, 50)
    assert placement(of_shapes((10**8, 8), (100, 8)))[0] == (5 * 10**7,) * 2
    assert placement(of_shapes((10, 4)).requires_grad_(False)) == ["replicated"]
    assert placement(small, placement={"t0": 1, "t1": 1}) == [1, 1, 0, 0]


def test_any_limit_is_met_or_answered_with_one_that_works():
    draw = random.Random(0)
    for _ in range(60):
        ranks, rule = draw.randint(1, 5), draw.choice(RULES)
        shapes = [(draw.randint(1, 300), draw.choice([1, 3, 16, 130])) for _ in range(5)]
        tables, options = of_shapes(*shapes), options_for(rule)
        options["placement"] = draw.choice([None, None, {"t0": draw.choice(KINDS)}])
        with pytest.raises(PlanError) as caught:
            EmbeddingBagSharder(memory_per_rank=1, **options).plan(tables, ranks)
        least = int(re.search(r"Allow ([\d,]+)", str(caught.value))[1].replace(",", ""))
        for limit in (least, least + 100, 2 * least):
            plan = EmbeddingBagSharder(memory_per_rank=limit, **options).plan(tables, ranks)
            assert max(plan.bytes_per_rank) <= limit
        again = EmbeddingBagSharder(**options | {"placement": plan.placement}).plan(tables, ranks)
        assert again == plan
        if options["placement"] is None:  # at most one row above a perfect split
            whole = EmbeddingBagSharder(**options).plan(tables, 1).bytes_per_rank[0]
            assert least <= whole / ranks + 130 * 8


@pytest.mark.ranks(2)
def test_auto_plan_shards_the_tables_and_leaves_the_rest_whole():
    dense = mixed()
    head = nn.Sequential(nn.Linear(57, 64), nn.ReLU(), nn.Linear(64, 1))
    model, batch = nn.Sequential(dense, head), random_batch(dense, 3)
    expected = model(batch)
    plan = auto_plan(model)
    assert list(plan.plan) == ["0"]
    shard_module(model, plan)
    assert held(model.parameters()) == plan.bytes_per_rank[dist.get_rank()]
    assert isinstance(dense["sum"].weight, ShardedTensor)
    assert_close(model(batch), expected)
    assert auto_plan(model).plan == {}


def test_auto_plan_says_why_a_collection_stays_whole():
    plan = auto_plan(nn.Sequential(of_shapes((4, 2), max_norm=1)), world_size=2)
    assert not plan.plan
    assert "max_norm" in str(plan)


@pytest.mark.ranks(2)
def test_ranks_that_would_plan_differently_change_nothing():
    model = nn.Sequential(mixed())
    for options in ({"placement": dist.get_rank()}, {"optimizer": "sgd", "lr": dist.get_rank()}):
        with pytest.raises(MismatchError):
            shard_module(model, shardplug.ShardingPlan({"0": EmbeddingBagSharder(**options)}))
    assert not any(isinstance(p, ShardedTensor) for p in model.parameters())
    assert not model[0].rank_local
    with pytest.raises(ValueError, match="src_rank"):
        EmbeddingBagSharder(src_rank=7).shard(model[0])
    assert not model[0].rank_local


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adam", "lr": 1}, "optimizer must be"),
        ({"optimizer": "sgd"}, "and its lr"),
        ({"lr": 0.1}, "and its lr"),
        ({"optimizer": "sgd", "lr": float("nan")}, "lr must be"),
        ({"eps": 0}, "eps must be"),
        ({"memory_per_rank": "1GB"}, "number of bytes"),
        ({"bag_lengths": 20}, "must map features"),
        ({"bag_lengths": {"t9": 1}}, "the feature 't9'"),
        ({"placement": {"t9": 0}}, "the table 't9'"),
        ({"placement": "rows"}, "cannot place"),
        ({"placement": 2}, "a rank from 0 to 1"),
        ({"placement": [1, 1]}, "add up to 4"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        EmbeddingBagSharder(**options).plan(of_shapes((4, 2)), 2)


def test_tables_that_would_act_differently_when_sharded_are_refused():
    class Doubled(nn.EmbeddingBag):
        def forward(self, *args):
            return 2 * super().forward(*args)

    hooked, tied, extra = (of_shapes((4, 2), (4, 2)) for _ in range(3))
    hooked["t0"].register_forward_hook(print)
    tied["t1"].weight = tied["t0"].weight
    extra.scale = nn.Parameter(torch.ones(()))
    for tables, message in [
        (of_shapes((4, 2), scale_grad_by_freq=True), "scale_grad_by_freq"),
        (EmbeddingBagCollection({"t": Doubled(4, 2)}), "forward method"),
        (hooked, "hooks"),
        (tied, "the weight of 't0'"),
        (extra, "parameters beside"),
    ]:
        with pytest.raises(ValueError, match=message):
            EmbeddingBagSharder().plan(tables, 2)
    with pytest.raises(TypeError, match="not a Linear"):
        EmbeddingBagSharder().plan(nn.Linear(1, 1), 2)


@pytest.mark.ranks(2)
def test_a_table_that_is_tied_to_another_layer_is_refused():
    model = nn.Sequential(mixed(), nn.Linear(19, 11))
    model[1].weight = model[0]["sum"].weight
    with pytest.raises(ValueError, match=r"'sum\.weight' is tied to '1\.weight'"):
        shard_module(model, shardplug.ShardingPlan({"0": "embedding-bags"}))
    assert not any(isinstance(p, ShardedTensor) for p in model.parameters())
    model[1] = EmbeddingBagCollection({"again": model[0]["sum"]})
    with pytest.raises(ValueError, match=r"tied to '1\.again\.weight'"):
        shard_module(model, shardplug.ShardingPlan({"*": "embedding-bags"}))
    model[1] = model[0]
    shard_module(model, shardplug.ShardingPlan({"*": "embedding-bags"}))
    assert model[1].plan is not None


def test_auto_plan_keeps_tables_within_each_ranks_limit():
    model = nn.Sequential(of_shapes((100, 4), (60, 4)))
    small, large = auto_plan(model, world_size=2, memory_per_rank=[700, 2200]).bytes_per_rank
    assert small <= 700 and large <= 2200


@pytest.mark.parametrize("shapes", [[(4000, 64)], [(500, 4)] * 8])
def test_auto_plan_shares_tables_by_speed(shapes):
    plan = auto_plan(nn.Sequential(of_shapes(*shapes)), world_size=2, speed_per_rank=[1, 3])
    slow, fast = plan.bytes_per_rank
    assert fast == 3 * slow
