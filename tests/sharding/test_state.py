"""What sharding does to parameters, buffers and the generator."""

import copy
import weakref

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
from torch import nn

import shardplug
from shardplug import ShardedTensor, ShardingPlan, full_tensor, shard_module, shard_parameter
from shardplug.errors import MismatchError
from shardplug_modules import broadcast


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.norm = nn.LayerNorm(4)
        self.fc = nn.Linear(4, 4)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.fc(self.norm(self.embed(ids))))


class Odds(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 5)
        self.frozen = nn.Parameter(torch.rand(5), requires_grad=False)
        self.turned = nn.Parameter(torch.rand(3, 7).t())
        self.register_buffer("table", torch.rand(5, 2))
        self.register_buffer("flags", torch.rand(7) > 0.5)
        self.register_buffer("count", torch.randint(2**60, ()))
        self.register_buffer("halves", torch.rand(3).bfloat16())
        self.register_buffer("nothing", torch.empty(0, 2))
        self.register_buffer("expanded", torch.rand(1, 3).expand(4, 3))
        self.register_buffer("scratch", torch.rand(4), persistent=False)


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("bucket", [7, 2**20])
def test_every_rank_takes_the_source_ranks_state(world_size, bucket, monkeypatch):
    monkeypatch.setattr(broadcast, "BUCKET_BYTES", bucket)
    source = world_size - 1
    dense, model = built_on(source, Odds), built_on(dist.get_rank(), Odds)
    plan = dict.fromkeys(["fc.weight", "frozen", "table", "scratch"], chunks(0))
    assert shard_module(model, ShardingPlan(plan), source) is model
    assert sharded_names(model) == ["frozen", "table", "fc.weight"]
    assert_same_state(model, dense)
    assert torch.equal(full_tensor(model.scratch), dense.scratch)
    assert isinstance(model.fc.weight, nn.Parameter)
    assert model.fc.weight.sharding_spec() == chunks(0)
    assert (model.fc.weight.requires_grad, model.frozen.requires_grad) == (True, False)
    assert not isinstance(model.table, nn.Parameter)
    assert model.turned.stride() == dense.turned.stride()
    seeded = torch.Generator().manual_seed(200 + source)
    assert torch.equal(torch.get_rng_state(), seeded.get_state())


@pytest.mark.ranks(2)
def test_the_broadcast_takes_as_many_collectives_for_many_tensors_as_for_one():
    counts = []
    for layers in (1, 40):
        with shardplug.count_collectives() as count:
            shard_module(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))), ShardingPlan({}))
        counts.append(count.calls)
    assert counts[0] == counts[1]


@pytest.mark.ranks(2)
def test_with_no_source_each_rank_keeps_its_values():
    model, own = (built_on(dist.get_rank(), lambda: nn.Linear(2, 2)) for _ in range(2))
    shard_module(model, ShardingPlan({"weight": chunks(0)}), src_rank=None)
    assert torch.equal(model.bias, own.bias)
    assert torch.equal(model.weight.local_tensor()[0], own.weight[dist.get_rank()])


@pytest.mark.ranks(3)
def test_a_subgroup_numbers_its_source_and_not_its_placements():
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        model = built_on(dist.get_rank(), Odds)
        shard_module(model, ShardingPlan({"fc.weight": chunks(0, [2, 1])}), 1, group)
        assert len(model.fc.weight.local_tensor()) == dist.get_rank() + 1
        assert_same_state(model, built_on(2, Odds))


@pytest.mark.ranks(2)
def test_unseeded_ranks_agree_on_dropout():
    model = built_on(dist.get_rank(), lambda: nn.Sequential(nn.Linear(4, 64), nn.Dropout()))
    shard_module(model, ShardingPlan({"0.weight": chunks(1)}))
    first, second = shardplug.group_of().exchange(model(torch.ones(4)).tolist())
    assert first == second
    assert 0 in first


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("key", ["embed.weight", "head.weight"])
def test_tied_parameters_stay_one(key):
    dense = Tied()
    model = shard_module(copy.deepcopy(dense), ShardingPlan({key: chunks(0)}))
    assert model.head.weight is model.embed.weight
    assert sharded_names(model) == ["embed.weight", "head.weight"]
    for each in (dense, model):
        full_tensor(each(torch.tensor([4, 0, 4]))).square().sum().backward()
    assert_same_gradients(model, dense)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("offset", [0, 2])
@pytest.mark.parametrize(
    "shard",
    [
        lambda model: shard_module(model, ShardingPlan({"embed.weight": chunks(0)})),
        lambda model: shard_module(model, ShardingPlan({"head.weight": chunks(0)})),
        lambda model: shard_module(model, ShardingPlan({"embed": "embedding"})),
        lambda model: shard_parameter(model, "embed.weight", chunks(0)),
    ],
)
def test_a_tie_through_memory_alone_is_refused(shard, offset):
    model = Tied()
    model.head.weight = nn.Parameter(model.embed.weight.detach()[offset:])
    with pytest.raises(ValueError, match="share memory"):
        shard(model)
    assert not sharded_names(model)
    assert model.head.weight.data_ptr() == model.embed.weight[offset].data_ptr()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dim", [0, 1])
def test_separate_parts_of_one_storage_are_no_tie(dim):
    whole = torch.randn(4, 6)
    model = nn.ParameterList(whole.chunk(2, dim))
    shard_module(model, ShardingPlan({"*": chunks(0)}))
    assert torch.equal(torch.cat([full_tensor(x) for x in model], dim), whole)


@pytest.mark.ranks(2)
def test_a_parameter_stays_the_same_object_for_those_who_hold_it():
    model = Tied()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.embed.weight.note = "kept"
    shard_parameter(model.embed, "weight", chunks(0))
    assert isinstance(model.head.weight, ShardedTensor)
    assert model.head.weight is model.embed.weight is optimizer.param_groups[0]["params"][0]
    assert model.embed.weight.note == "kept"


@pytest.mark.ranks(2)
def test_hooks_work_on_a_parameter_that_once_had_some():
    model, seen = nn.Linear(2, 2), []
    model.weight.register_hook(print).remove()
    model.weight.register_post_accumulate_grad_hook(print).remove()
    shard_parameter(model, "weight", chunks(0))
    model.weight.register_hook(seen.append)
    model.weight.register_post_accumulate_grad_hook(seen.append)
    full_tensor(model.weight).sum().backward()
    assert len(seen) == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hold", [lambda w: (w * w).sum(), lambda w: w[0], weakref.ref])
def test_ties_hold_while_something_refers_to_the_dense_data(hold):
    model = Tied()
    dense, _held = copy.deepcopy(model), hold(model.embed.weight)
    shard_module(model, ShardingPlan({"embed.weight": chunks(0)}))
    assert isinstance(model.head.weight, ShardedTensor)
    assert model.head.weight is model.embed.weight
    assert_same_state(model, dense)


@pytest.mark.ranks(2)
def test_sharding_again_moves_only_what_the_plan_changes():
    dense = Tied()
    plan = {"embed.weight": chunks(0), "fc.weight": chunks(0), "fc.bias": chunks(0)}
    model = shard_module(copy.deepcopy(dense), ShardingPlan(plan))
    memory = model.fc.weight.local_tensor().data_ptr()
    shard_module(model, ShardingPlan({"head.weight": chunks(1), "fc.weight": chunks(0)}))
    assert model.embed.weight.sharding_spec() == chunks(1)
    assert model.fc.weight.local_tensor().data_ptr() == memory
    assert_same_state(model, dense)
    with pytest.raises(ValueError, match="another process group"):
        shard_parameter(model.fc, "bias", chunks(0), process_group=dist.new_group([0, 1]))


@pytest.mark.ranks(1, 2, 3)
def test_a_meta_module_is_initialised_as_the_dense_one_is():
    def build():
        layers = nn.Embedding(5, 4, padding_idx=3), nn.Linear(4, 7), nn.BatchNorm1d(7)
        return nn.Sequential(*layers, nn.MultiheadAttention(4, 2))

    dense, model = built_on(0, build), on_meta(build)
    torch.manual_seed(100 + dist.get_rank())
    plan = {"0.weight": chunks(0), "1.weight": chunks(1), "3.in_proj_weight": chunks(0)}
    assert_same_state(shard_module(model, ShardingPlan(plan)), dense)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("plan", [lambda: {"0.weight": chunks(0)}, lambda: {"0": "embedding"}])
def test_a_parent_initialises_a_meta_tensor_however_the_plan_reaches_it(plan):
    class Parent(nn.Sequential):
        def reset_parameters(self):
            nn.init.constant_(self[0].weight, 3)
            nn.init.constant_(self[1].weight, 4)

    model = on_meta(lambda: Parent(nn.Embedding(5, 2), nn.Linear(2, 2)))
    model[1].weight = nn.Parameter(torch.ones(2, 2))
    shard_module(model, ShardingPlan(plan()))
    assert full_tensor(model[0].weight).tolist() == [[3, 3]] * 5
    assert model[1].weight.tolist() == [[1, 1]] * 2


@pytest.mark.ranks(2)
def test_placements_may_name_the_meta_device():
    spec = chunks(0, ["rank:0/meta", "rank:1/meta"])
    model = shard_module(nn.Linear(2, 4), ShardingPlan({"weight": spec}))
    assert model.weight.is_meta


@pytest.mark.ranks(2)
def test_meta_ties_hold_and_real_values_are_not_reset():
    model = on_meta(Tied)
    model.head.weight = model.embed.weight
    model.fc.bias = nn.Parameter(torch.full((4,), 7.0))
    model.extra = nn.Parameter(torch.empty(2, device="meta"))
    expected = built_on(0, lambda: nn.Embedding(5, 4).weight)
    torch.manual_seed(100)
    shard_module(model, ShardingPlan({"head.weight": chunks(0)}))
    assert model.head.weight is model.embed.weight
    assert_close(model.head.weight, expected)
    assert model.fc.bias.tolist() == [7] * 4
    assert model.head.bias.isfinite().all()
    assert model.extra.isnan().all()  # nothing says how to initialise it


@pytest.mark.ranks(3)
@pytest.mark.parametrize("source_has_values", [False, True])
def test_no_rank_makes_a_whole_tensor_from_a_meta_one(source_has_values):
    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if type(out) is torch.Tensor and not out.is_meta:
                self.largest = max(self.largest, out.untyped_storage().nbytes())
            return out

    def build():
        return nn.ParameterDict({"big": torch.rand(300, 100), "small": torch.rand(3)})

    real = source_has_values and dist.get_rank() == 1
    model = built_on(1, build) if real else on_meta(build)
    with Watch() as watch:
        shard_module(model, ShardingPlan({"big": chunks(0)}), src_rank=1)
    assert real or watch.largest == 100 * 100 * 4
    if source_has_values:
        assert_same_state(model, built_on(1, build))


@pytest.mark.ranks(2)
def test_a_source_without_values_is_refused():
    model = Tied() if dist.get_rank() == 1 else on_meta(Tied)
    with pytest.raises(MismatchError, match="Pass src_rank=1"):
        shard_module(model, ShardingPlan({"fc.weight": chunks(0)}))
    with pytest.raises(MismatchError, match="no values to send"):
        shardplug.shard_tensor(model.fc.weight, chunks(0))
