"""`shard_module` and its kin, over one axis of a mesh after another."""

import copy

import pytest
import torch
import torch.distributed as dist
from tests.mesh.meshes import axes, cut, randn
from tests.sharding.helpers import assert_close, assert_same_gradients, assert_same_state, built_on
from torch import nn

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor, layout_of, shard_module
from shardplug.errors import MismatchError

pytestmark = pytest.mark.ranks(4)


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3), nn.LayerNorm(3))


def over(axis, model, dims, src_rank=0, **outputs):
    plan = {path: ChunkShardingSpec(dim, axis.ranks) for path, dim in dims.items()}
    return shard_module(model, ShardingPlan(plan, **outputs), src_rank, axis)


def on_both(model):
    outer, inner = axes()
    over(inner, model, {"0.*": 0, "2.weight": 1})
    return over(outer, model, {"0.weight": 0, "2.weight": 0, "3.weight": 0})


def test_a_second_group_adds_a_cut_and_all_ranks_get_the_first_ones_values():
    model, dense = on_both(built_on(dist.get_rank(), mlp)), built_on(0, mlp)
    assert [len(layout_of(x).groups) for x in model.parameters() if layout_of(x)] == [2, 1, 2, 1]
    assert len(model[0].weight.local_tensor()) == [2, 2, 2, 1][dist.get_rank()]
    assert_same_state(model, dense)
    x = randn(4, 5).detach().float()
    assert_close(out := model(x), expected := dense(x))
    for each in (out, expected):
        each.sin().sum().backward()
    assert_same_gradients(model, dense)


def test_shard_parameter_adds_a_cut_to_tied_weights_and_can_move_one():
    outer, inner = axes()
    model = built_on(0, lambda: nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)))
    model[1].weight = weight = model[0].weight
    dense = copy.deepcopy(model)
    for axis, dim in ((outer, 0), (inner, 0), (outer, 1)):
        shardplug.shard_parameter(model, "1.weight", ChunkShardingSpec(dim, axis.ranks), 0, axis)
    assert model[0].weight is model[1].weight is weight
    assert {split.group: dim for dim, split in layout_of(weight).cuts} == {outer: 1, inner: 0}
    assert_same_state(model, dense)


@pytest.mark.parametrize("late", [False, True])
def test_a_meta_model_gets_the_values_of_its_dense_initialisation(late):
    with torch.device("meta"):
        model = mlp()
    torch.manual_seed(100 + dist.get_rank())
    if late:
        with shardplug.keep_on_meta():
            on_both(model)
        assert all(x.is_meta for x in model.parameters())
        shard_module(model, ShardingPlan({}))
    else:
        on_both(model)
    assert len(layout_of(model[0].weight).groups) == 2
    assert_same_state(model, built_on(0, mlp))


def test_only_the_first_rank_needs_values():
    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = built_on(0, mlp)
    with shardplug.keep_on_meta():
        on_both(model)
    for axis in axes():
        over(axis, model, {})
    assert_same_state(model, built_on(0, mlp))


def test_outputs_keep_their_other_axes_and_the_root_takes_every_sum():
    outer, inner = axes()
    dense, x = built_on(0, mlp)[:3].double(), randn(4, 5)
    dims = {"0.*": 0, "2.weight": 1}
    out = over(inner, copy.deepcopy(dense), dims)(cut(x, (0, None)))
    assert layout_of(out).groups == (outer,) and not shardplug.pending_groups(out)
    assert_close(out, dense(x))
    for dim in (0, 1):
        plan = {"": ChunkShardingSpec(dim, inner.ranks)}
        out = over(inner, copy.deepcopy(dense), dims, output_plan=plan)(cut(x, (0, None)))
        assert {split.group: at for at, split in layout_of(out).cuts} == {outer: 0, inner: dim}
        assert_close(out, dense(x))


def test_state_moves_between_meshes():
    def holder(dims, seed):
        model = built_on(seed, mlp)
        model.table = cut(randn(5 + seed, 6)[:5].detach(), dims)
        model.register_state_dict_post_hook(shardplug.state_dict_hook)
        model.register_load_state_dict_pre_hook(shardplug.pre_load_state_dict_hook)
        return model

    source, target = on_both(holder((0, 1), 0)), holder((1, 1), 1)
    for axis in axes():
        over(axis, target, {"0.weight": 1, "2.*": 0})
    layouts = [layout_of(x) for x in target.state_dict().values()]
    whole = {name: full_tensor(x) for name, x in source.state_dict().items()}
    for state in (source.state_dict(), {name: x + 1 for name, x in whole.items()}):
        target.load_state_dict(state)
        for name, x in target.state_dict().items():
            assert torch.equal(full_tensor(x), full_tensor(state[name]))
        assert [layout_of(x) for x in target.state_dict().values()] == layouts


def test_auto_plan_counts_and_extends_the_cuts_of_other_axes():
    outer, inner = axes()
    dense = built_on(0, lambda: nn.Sequential(nn.Linear(4, 16, False), nn.Linear(16, 4, False)))
    model = over(outer, copy.deepcopy(dense), {"0.weight": 1})
    plan = shardplug.auto_plan(model, inner)
    assert plan.bytes_per_rank == [4 * (16 + 32)] * 2
    shard_module(model, plan, process_group=inner)
    assert sum(x.local_tensor().nbytes for x in model.parameters()) == 4 * (16 + 32)
    assert shardplug.auto_plan(model, inner).bytes_per_rank == plan.bytes_per_rank
    assert_same_state(model, dense)


def test_groups_side_by_side_must_cut_alike():
    outer, inner = axes()
    model = over(inner, built_on(0, mlp), {"0.weight": 0})
    before = layout_of(model[0].weight)
    with pytest.raises(MismatchError, match=r"the cut of '0\.weight'"):
        over(outer, model, {"0.weight": inner.rank})
    with pytest.raises(ValueError, match="already sharded over another process group"):
        over(shardplug.group_of(), model, {"0.weight": 0})
    assert layout_of(model[0].weight) is before
    unlike = over(inner, built_on(0, mlp), {"0.weight": outer.rank})
    with pytest.raises(MismatchError, match=r"the part of '0\.weight'"):
        over(outer, unlike, {})
