"""What a plan may say, and how a wrong one is refused."""

import pytest
import torch
import torch.distributed as dist
from tests.sharding.helpers import assert_same_state, built_on, chunks, sharded_names
from torch import nn

import shardplug
from shardplug import ShardingPlan, shard_module, shard_parameter
from shardplug.errors import MismatchError

ROWS, COLUMNS = shardplug.ChunkShardingSpec(0, [0, 1]), shardplug.ChunkShardingSpec(1, [0, 1])
CONFLICT = "should not conflict with the submodule tree"


class Keep(shardplug.Sharder):
    def shard(self, module):
        return module


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc10 = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.layers = nn.ModuleList([nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 4)])
        self.alias = self.fc1
        self.head = nn.Linear(4, 4)
        self.head.weight = self.fc10.weight


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("plan", "error", "text"),
    [
        ({"layers.0.wieght": ROWS}, AttributeError, "has no 'wieght'. Did you mean 'weight'"),
        ({"layer.*.weight": ROWS}, AttributeError, "Net has no 'layer'. Did you mean 'layers'"),
        ({"layers.*.baias": ROWS}, AttributeError, "Did you mean 'bias'"),
        ({"layers.7.weight": ROWS}, AttributeError, "It has '0', '1', '2'"),
        ({"fc*.weight": ROWS}, AttributeError, "whole part"),
        ({"fc1.weight.x": ROWS}, AttributeError, "not a module"),
        ({"fc1": ROWS}, ValueError, "Did you mean 'fc1.weight'"),
        ({"": ROWS}, ValueError, "needs a parameter or buffer"),
        ({"fc10.bias": ROWS}, ValueError, "it is None"),
        ({"fc1.bias": COLUMNS}, ValueError, "'fc1.bias': Invalid sharding dim"),
        ({"fc1.bias": shardplug.ChunkShardingSpec(0, [0, 5])}, ValueError, "rank 5"),
        ({"fc1.weight": 0}, TypeError, "give a ShardingSpec"),
        ({"fc1": Keep}, TypeError, "Sharder instance"),
        ({3: ROWS}, TypeError, "dotted path"),
        ({"fc1": "no_such_sharder"}, ValueError, "no_such_sharder"),
        ({"fc1.weight": Keep()}, AttributeError, "must name a module"),
        ({"": Keep()}, KeyError, "path must not be empty for custom sharder!"),
        ({"fc1": Keep(), "fc1.bias": ROWS}, RuntimeError, CONFLICT),
        ({"fc1": Keep(), "alias.bias": ROWS}, RuntimeError, CONFLICT),
        ({"layers": Keep(), "layers.0": Keep()}, RuntimeError, CONFLICT),
        ({"fc1": Keep(), "alias": Keep()}, ValueError, "already has a sharder"),
        ({"fc10.weight": ROWS, "head.weight": COLUMNS}, ValueError, "tied to 'fc10.weight'"),
        ({"*.weight": ROWS, "fc1.weight": COLUMNS}, ValueError, "another key"),
        (ShardingPlan({}, {"fc2": ROWS}), AttributeError, "Did you mean 'fc1'"),
        (ShardingPlan({}, {"fc1": "rows"}), TypeError, "output_plan"),
        (ShardingPlan({}, {"fc1": ROWS, "alias": COLUMNS}), ValueError, "two different specs"),
        (ShardingPlan({"layers": Keep()}, {"layers.0": ROWS}), RuntimeError, CONFLICT),
        (ShardingPlan({}, None, ["hed"]), AttributeError, "Did you mean 'head'"),
        (ShardingPlan({}, None, "head"), TypeError, "list of paths"),
    ],
)  # fmt: skip
def test_a_wrong_plan_changes_nothing(plan, error, text):
    plan = ShardingPlan(plan) if isinstance(plan, dict) else plan
    plan.plan = {"head.bias": ROWS, **plan.plan}
    model = built_on(dist.get_rank(), Net)
    state = torch.get_rng_state()
    with pytest.raises(error, match=text):
        shard_module(model, plan)
    assert torch.equal(torch.get_rng_state(), state)
    assert not sharded_names(model)
    assert_same_state(model, built_on(dist.get_rank(), Net))


@pytest.mark.ranks(2)
def test_wrong_arguments():
    with pytest.raises(TypeError, match=r"ShardingPlan\({"):
        shard_module(Net(), {"fc1.weight": ROWS})
    with pytest.raises(TypeError, match=r"nn\.Module"):
        shard_module(torch.ones(2), ShardingPlan({}))
    with pytest.raises(ValueError, match="src_rank"):
        shard_module(Net(), ShardingPlan({}), src_rank=2)
    with pytest.raises(ValueError, match="run the module once"):
        shard_module(nn.LazyLinear(2), ShardingPlan({}))
    with pytest.raises(AttributeError, match="Did you mean 'weight'"):
        shard_parameter(nn.Linear(2, 2), "weigth", ROWS)
    with pytest.raises(ValueError, match="it is None"):
        shard_parameter(nn.Linear(2, 2, bias=False), "bias", ROWS)
    hooked = nn.Linear(2, 2)
    hooked.weight.register_hook(torch.neg)
    with pytest.raises(ValueError, match="gradient hooks"):
        shard_parameter(hooked, "weight", ROWS)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda m, p: p.plan.update({"fc1.weight": COLUMNS}), MismatchError, "of 'fc1.weight'"),
        (lambda m, p: p.plan.clear(), MismatchError, "rank 1 has nothing"),
        (lambda m, p: p.plan.update(layers=Keep()), MismatchError, "sharder of 'layers'"),
        (lambda m, p: setattr(p, "output_plan", {"": ROWS}), MismatchError, "output of ''"),
        (lambda m, p: m.layers.double(), MismatchError, "rank 1 has torch.float64"),
        (lambda m, p: m.layers.requires_grad_(False), MismatchError, "rank 1 has frozen"),
        (lambda m, p: m.layers.__setitem__(0, nn.Linear(4, 5)), MismatchError, r"\[5, 4\]"),
        (lambda m, p: setattr(m.head, "weight", m.fc1.weight), MismatchError, "tied to"),
        (lambda m, p: p.plan.update({"fc2.weight": ROWS}), AttributeError, "no 'fc2'"),
        (lambda m, p: shardplug.register_plugin(SINC, "odd"), MismatchError, "plugin 'odd'"),
    ],
)  # fmt: skip
def test_ranks_that_disagree_all_raise(change, error, text):
    shardplug.group_of()
    model, plan = Net(), ShardingPlan({"fc1.weight": ROWS})
    if dist.get_rank() == 1:
        change(model, plan)
    with pytest.raises(error, match=text):
        shard_module(model, plan)
    assert not sharded_names(model)
    assert shardplug.group_of().exchange(1) == [1, 1]


@shardplug.sharded_op(torch.sinc)
def SINC(types, args, kwargs, process_group):
    return NotImplemented


@pytest.mark.ranks(1, 3)
def test_a_star_is_one_part_and_a_sharder_owns_only_its_subtree():
    plan = {"layers.*.weight": chunks(0), "fc1": Keep(), "fc10.*": chunks(1)}
    model = shard_module(Net(), ShardingPlan(plan))
    names = ["fc10.weight", "layers.0.weight", "layers.2.weight", "head.weight"]
    assert sharded_names(model) == names


@pytest.mark.ranks(2)
def test_a_planner_builds_a_plan():
    class Biases(shardplug.ShardingPlanner):
        def build_plan(self, module):
            return ShardingPlan({"bias": ROWS})

    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="build_plan"):
        shard_module(model, Biases())
    assert sharded_names(shard_module(model, Biases().build_plan(model))) == ["bias"]


def test_a_plan_prints_as_a_table():
    plan = ShardingPlan({"fc1.weight": ROWS, "a": Keep(), "b.*": "tables"}, {"": COLUMNS}, [""])
    assert str(plan).splitlines() == [
        "fc1.weight  dim 0 in chunks on rank:0, rank:1",
        "a           Keep",
        "b.*         the sharder 'tables'",
        "(root)      output: dim 1 in chunks on rank:0, rank:1",
        "(root)      output: the local tensor",
    ]
