"""Quantized models on ranks. The oracle is the same model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from tests.quant.helpers import (
    SCHEMES,
    Gated,
    assert_computes_alike,
    assert_same_tensors,
    collectives_in,
    language_model,
    sharded,
)
from tests.sharding.helpers import assert_close, chunks
from tests.test_manual import run
from torch import nn

import shardplug
from shardplug import ShardingPlan, layout_of
from shardplug.errors import MismatchError, PlanError
from shardplug_quant import _linear, quantize


def held(model):
    return sum(getattr(x, "local_tensor", x.detach)().nbytes for x in model.parameters())


def by_hand(model):
    """Equal chunks, whose edges are not those of the groups."""
    specs = {"0.weight": chunks(0), "1.down.weight": chunks(1)}
    specs |= {"1.gate.*": chunks(0), "*.up.weight": chunks(0), "1.up.bias": chunks(0)}
    return shardplug.shard_module(model, ShardingPlan(specs))


@pytest.mark.ranks(1, 2, 3, 5)
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shard", [sharded, by_hand])
def test_before_and_after_sharding_equal_one_process(scheme, shard):
    dense, ids = language_model(), torch.randint(19, (2, 5))
    expected = quantize(copy.deepcopy(dense), scheme)
    before = shard(quantize(copy.deepcopy(dense), scheme))
    for model in (before, quantize(shard(dense), scheme)):
        assert_same_tensors(model, expected)
        assert_computes_alike(model, expected, ids)
        assert model[0].qweight is model[3].qweight and model[0].scales is model[3].scales
        if dist.get_world_size() > 1:
            assert layout_of(model[0].qweight).dim == 0
            assert collectives_in(model[1], torch.randn(2, 64)) == {"all_reduce": 1}


@pytest.mark.ranks(7)
def test_more_ranks_than_groups():
    dense, x = Gated(hidden=96), torch.randn(3, 64)
    expected = quantize(copy.deepcopy(dense), "int4")
    for model in (sharded(copy.deepcopy(expected)), quantize(sharded(dense), "int4")):
        assert sorted(layout_of(model.down.scales).split.sizes) == [0] * 4 + [1] * 3
        assert_same_tensors(model, expected)
        assert_computes_alike(model, expected, x)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("group_size", [16, 64])
def test_a_table_cut_by_columns(group_size):
    """With groups of 64, all ranks need the one scale of each row."""
    dense, plan = language_model(), ShardingPlan({"0.weight": chunks(1)})
    options = {"scheme": "int4", "group_size": group_size, "skip": ["1"]}
    expected = quantize(copy.deepcopy(dense), **options)
    before = shardplug.shard_module(copy.deepcopy(expected), plan)
    for model in (before, quantize(shardplug.shard_module(dense, plan), **options)):
        assert layout_of(model[0].qweight).dim == 1
        assert_same_tensors(model, expected)
        assert_computes_alike(model, expected, torch.randint(19, (2, 5)))
        assert_close(model[0].weight + 0, expected[0].dequantize())
        with pytest.raises(RuntimeError, match="cannot be changed"):
            model[0].weight.data.mul_(2)
        with pytest.raises(IndexError):
            model(torch.tensor([19]))


@pytest.mark.ranks(3)
def test_a_plan_has_the_bytes_and_the_notes():
    model = nn.Sequential(Gated(), nn.LayerNorm(64), nn.Linear(64, 48), nn.LayerNorm(48))
    with pytest.warns(UserWarning, match="groups of 32 do not fit its width, 48"):
        quantize(model.append(nn.Linear(48, 5)), "int4")
    usual = shardplug.auto_plan(model)
    assert usual.bytes_per_rank == shardplug.auto_plan(model, world_size=3).bytes_per_rank
    assert "do not fit its width" in usual.notes["4.weight"] and "2.qweight" in usual.notes
    with pytest.raises(PlanError, match="too much"):
        shardplug.auto_plan(model, memory_per_rank=1000)
    plan = shardplug.auto_plan(model, memory_per_rank=max(usual.bytes_per_rank) - 1)
    assert "2.qweight" in plan.plan
    assert held(shardplug.shard_module(model, plan)) == plan.bytes_per_rank[dist.get_rank()]


@pytest.mark.ranks(2)
def test_bad_input_raises_on_every_rank():
    model = sharded(language_model())
    with pytest.raises(MismatchError, match="scheme"):
        quantize(model, SCHEMES[dist.get_rank()])
    with pytest.raises(ValueError, match="even number"):
        quantize(model, "int8", group_size=32 + dist.get_rank())
    assert not hasattr(model[0], "qweight")

    model = quantize(Gated(), "int8")
    with pytest.raises(ValueError, match="two keys give it different specs"):
        shardplug.shard_module(model, ShardingPlan({"*.weight": chunks(0), "up.weight": chunks(1)}))
    boxes = [([0, 0], [32, 32], 0), ([0, 32], [32, 32], 1), ([32, 0], [192, 64], 1)]
    grid = shardplug.EnumerableShardingSpec([shardplug.ShardMetadata(*box) for box in boxes])
    with pytest.raises(ValueError, match="only by rows or by columns"):
        shardplug.shard_module(model, ShardingPlan({"up.weight": grid}))
    assert not any(map(layout_of, model.parameters()))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "options",
    [{"data": 2}, {"data": 2, "fully_shard": True}, {"sequence_parallel": True}, {"data": 4}],
    ids=str,
)
def test_parallelize(options):
    dense, ids = language_model(), torch.randint(19, (4, 5))
    expected = quantize(copy.deepcopy(dense), "int4")
    models = [shardplug.parallelize(copy.deepcopy(expected), **options)]
    shardplug.parallelize(dense, **options)
    if options.get("fully_shard"):
        with pytest.raises(ValueError, match="Quantize first"):
            quantize(dense, "int4")
    else:
        models.append(quantize(dense, "int4"))
    for model in models:
        assert_same_tensors(model, expected)
        assert_computes_alike(model, expected, ids)


@pytest.mark.ranks(3)
def test_a_checkpoint_loads_on_other_ranks_and_into_a_meta_model(tmp_path):
    expected, ids = quantize(language_model(), "int4"), torch.randint(19, (2, 5))
    shardplug.save(sharded(copy.deepcopy(expected)).state_dict(), tmp_path / "saved")
    pair = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        with torch.device("meta"):
            model = quantize(language_model(), "int4")
        shardplug.shard_module(model, shardplug.auto_plan(model, pair), process_group=pair)
        assert shardplug.full_tensor(model(ids)).isfinite().all()  # it was initialised
        shardplug.load(model.state_dict(), tmp_path / "saved", pair)
        assert_same_tensors(model, expected)
        assert_computes_alike(model, expected, ids)
    with pytest.raises(ValueError, match="qweight"):
        shardplug.load(sharded(quantize(language_model(), "int8")).state_dict(), tmp_path / "saved")


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_it_compiles(monkeypatch):
    expected = quantize(language_model(), "int4")
    model = shardplug.compile_module(sharded(copy.deepcopy(expected)), fullgraph=True)
    assert_computes_alike(model, expected, torch.randint(19, (1, 1)))
    ids = torch.randint(19, (1, 1))
    with torch.no_grad():
        logits = expected(ids)
        monkeypatch.setattr(_linear, "_check", None)  # which an eager layer would call
        assert_close(model(ids), logits)


@pytest.mark.ranks(3)
def test_the_manual():
    assert run("docs/quantizing.md").printed == [(96, 64, 64)]


@pytest.mark.ranks(2)
def test_example_inputs_and_speeds_reach_the_dense_twin():
    def build():
        torch.manual_seed(0)
        parts = nn.Sequential(nn.Linear(64, 256), nn.ReLU()), nn.Sequential(nn.Linear(256, 64))
        return quantize(nn.Sequential(*parts), "int4")

    model, x = build(), torch.ones(3, 64)
    plan = shardplug.auto_plan(model, example_inputs=x, speed_per_rank=[3, 1])
    assert [shard.shard_sizes[0] for shard in plan.plan["0.0.qweight"].shards] == [192, 64]
    torch.testing.assert_close(shardplug.shard_module(model, plan)(x), build()(x))
