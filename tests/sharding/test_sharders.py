import collections
import copy

import pytest
import torch
import torch.distributed as dist
from tests.sharding.helpers import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    built_on,
    chunks,
    sharded_names,
)
from tests.sharding.test_state import Tied, on_meta
from torch import nn

import shardplug
from shardplug import Sharder, ShardingPlan, full_tensor, shard_module
from shardplug.errors import CollectiveError


class By(Sharder):
    """A sharder from a function."""

    def __init__(self, function):
        self.function = function

    def shard(self, module):
        return self.function(module)


def nested(plan):
    return By(lambda module: shard_module(module, ShardingPlan(plan)))


class Bags(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags = nn.ModuleDict(bags)

    def forward(self, ids):
        return torch.cat([bag(ids) for bag in self.bags.values()], dim=1)


class ShardedBags(Bags):
    pass


class HalfAndHalf(Sharder):
    def shard(self, module):
        plan = {f"bags.{name}.weight": chunks(i // 5) for i, name in enumerate(module.bags)}
        return shard_module(ShardedBags(module.bags), ShardingPlan(plan))


@pytest.mark.ranks(4, env={"SHARDPLUG_FALLBACK": "error"})
def test_ten_embedding_bags_under_a_custom_sharder():
    def build():
        bags = Bags({f"bag{i}": nn.EmbeddingBag(10, 8, mode="sum") for i in range(10)})
        return nn.Sequential(bags, nn.Linear(80, 6), nn.Tanh())

    dense, model = built_on(0, build), built_on(dist.get_rank(), build)
    shard_module(model, ShardingPlan({"0": HalfAndHalf()}))
    assert type(model[0]) is ShardedBags
    specs = [bag.weight.sharding_spec() for bag in model[0].bags.values()]
    assert specs == [chunks(0)] * 5 + [chunks(1)] * 5
    ids, weights = torch.randint(10, (7, 3)), torch.randn(7, 6)
    found, expected = model(ids), dense(ids)
    assert_close(found, expected)
    found.backward(weights)
    expected.backward(weights)
    assert_same_gradients(model, dense)


@pytest.mark.ranks(2)
def test_a_module_at_two_paths_is_sharded_once_and_replaced_at_both():
    shared, calls = nn.Linear(2, 2), []
    model = nn.ModuleDict({"a": shared, "b": nn.Sequential(shared), "c": shared})
    wrap = By(lambda module: calls.append(module) or nn.Sequential(module))
    shard_module(model, ShardingPlan({"a": wrap, "c": wrap}))
    assert calls == [shared]
    assert model["a"] is model["b"][0] is model["c"]
    assert model["a"][0] is shared


@pytest.mark.ranks(2)
def test_a_sharder_is_found_by_name():
    class Rows(Sharder):
        name = "rows"

        def shard(self, module):
            assert (self.src_rank, self.process_group) == (1, dist.group.WORLD)
            shardplug.shard_parameter(module, "weight", chunks(0))
            return module

    class Plugin:
        @shardplug.hookimpl
        def shardplug_sharders(self):
            return [Rows]

    shardplug.register_plugin(Plugin(), "test")
    model = shard_module(built_on(dist.get_rank(), Tied), ShardingPlan({"fc": "rows"}), 1)
    assert sharded_names(model) == ["fc.weight"]
    assert_same_state(model, built_on(1, Tied))


def fresh_embedding(module):
    new = nn.Embedding(5, 4, device="meta")
    new.weight = nn.Parameter(shardplug.shard_tensor(module.weight, chunks(0)))
    return new


@pytest.mark.ranks(2)
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: nested({"weight": chunks(0)}), lambda: By(fresh_embedding)]
)
def test_a_tie_to_the_outside_holds(make, held):
    model = built_on(dist.get_rank(), Tied)
    _view = model.embed.weight[0] if held else None
    shard_module(model, ShardingPlan({"embed": make()}), src_rank=1)
    assert model.head.weight is model.embed.weight
    assert sharded_names(model) == ["embed.weight", "head.weight"]
    assert_same_state(model, built_on(1, Tied))


@pytest.mark.ranks(3)
def test_a_nested_call_takes_the_outer_group_and_source():
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        model = built_on(2, Tied) if dist.get_rank() == 2 else on_meta(Tied)
        plan = {"fc": nested({"weight": chunks(0, [1, 2])})}
        shard_module(model, ShardingPlan(plan), 1, group)
        assert model.fc.weight.process_group is group
        assert_same_state(model, built_on(2, Tied))


@pytest.mark.ranks(2)
def test_a_nested_call_leaves_other_meta_tensors_for_later_sharders():
    def last(module):
        assert module.weight.is_meta
        return nested({"weight": chunks(0)}).shard(module)

    plan = {"embed": nested({}), "head": By(last)}
    model = shard_module(on_meta(Tied), ShardingPlan(plan))
    assert model.head.weight is model.embed.weight
    assert all(full_tensor(p).isfinite().all() for p in model.parameters())


@pytest.mark.ranks(2)
def test_a_nested_call_does_not_make_its_module_a_root():
    model = nn.Sequential(nn.Linear(4, 3, bias=False))
    shard_module(model, ShardingPlan({"0": nested({"weight": chunks(1)})}))
    assert model[0](torch.ones(4)).is_pending
    assert type(model(torch.ones(4))) is torch.Tensor


def vandal(module):
    shard_module(module, ShardingPlan({"weight": chunks(0)}, {"": chunks(0)}))
    module.bias, module.extra = None, nn.ReLU()
    raise ZeroDivisionError("midway")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: By(vandal), ZeroDivisionError, "midway"),
        (lambda: By(lambda module: None), TypeError, "must return a module"),
        (lambda: By(lambda module: nn.ReLU()), RuntimeError, "tied to 'embed.weight'"),
        (lambda: nested({"weight": chunks(1)}), ValueError, "tied to"),
    ],
)
def test_a_failing_sharder_leaves_the_module_as_it_was(make, error, text):
    model = Tied()
    dense, parts = copy.deepcopy(model), [*model.modules(), *model.parameters()]
    plan = {"embed.weight": chunks(0), "fc": By(nn.Sequential), "head": make()}
    with pytest.raises(error, match=text):
        shard_module(model, ShardingPlan(plan))
    assert list(map(id, parts)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert not sharded_names(model)
    ids = torch.tensor([1, 2])
    assert torch.equal(model(ids), dense(ids))
    shard_module(model, ShardingPlan({"fc.weight": chunks(0)}))  # the group is still in step
    assert_same_state(model, dense)


@pytest.mark.ranks(2)
def test_a_sharder_that_fails_on_one_rank_does_not_hang_the_other():
    model = Tied()
    fails = By(lambda module: 1 / dist.get_rank() and nested({"weight": chunks(0)}).shard(module))
    with pytest.raises([ZeroDivisionError, CollectiveError][dist.get_rank()], match="by zero"):
        shard_module(model, ShardingPlan({"embed.weight": chunks(0), "fc": fails}))
    assert not sharded_names(model)


def make_local(module):
    shardplug.shard_parameter(module, "weight", chunks(0))
    module.rank_local = True
    module.register_buffer("steps", torch.full([1 + dist.get_rank()], dist.get_rank()))
    return module


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", [[], ["embed.weight"]])
def test_a_plan_of_only_rank_local_modules_leaves_the_generator_alone(others):
    model, dense = built_on(dist.get_rank(), Tied), built_on(0, Tied)
    shard_module(model, ShardingPlan({"fc": By(make_local), **dict.fromkeys(others, chunks(0))}))
    seed = 200 if others else 200 + dist.get_rank()
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())
    assert torch.equal(model.head.bias, dense.head.bias)
    shard_module(model, ShardingPlan({}))
    assert model.fc.steps.tolist() == [[0], [1, 1]][dist.get_rank()]


@pytest.mark.ranks(2)
def test_a_sharder_with_no_group_borrows_that_of_the_call():
    class Rows(shardplug.Sharder):
        def shard(self, module):
            ranks = shardplug.group_of(self.process_group).ranks
            shardplug.shard_parameter(module, "weight", chunks(0, ranks))
            return module

    alone, _ = torch.distributed.new_subgroups(1)
    sharder = Rows()
    model = shard_module(nn.Sequential(nn.Linear(2, 4)), ShardingPlan({"0": sharder}), 0, alone)
    assert model[0].weight.local_tensor().shape == (4, 2)
    assert sharder.process_group is None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("base", [dict, collections.OrderedDict])
def test_a_failure_keeps_a_dict_that_refuses_changes(base):
    class Frozen(base):
        update = __setitem__ = None

        def __init__(self, width):
            base.__setitem__(self, "width", width)

    class Failing(shardplug.Sharder):
        def shard(self, module):
            raise KeyError("no such head")

    model = nn.Sequential(nn.Linear(2, 2))
    model[0].config = Frozen(2)
    with pytest.raises(KeyError, match="no such head"):
        shardplug.shard_module(model, ShardingPlan({"0": Failing()}))
    assert model[0].config == {"width": 2}
