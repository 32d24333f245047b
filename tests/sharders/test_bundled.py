"""The bundled sharders, through auto_plan, against the dense module."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tests.sharding.helpers import assert_close, assert_same_gradients, sharded_names
from torch import nn

import shardplug
from shardplug import ShardingPlan, auto_plan, shard_module
from shardplug.testing import assert_collectives


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(6, 7), nn.Linear(7, 6), nn.Linear(6, 7)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_head, self.qkv, self.out = 3, nn.Linear(6, 18), nn.Linear(6, 6)

    def forward(self, x):
        q, k, v = (y.unflatten(-1, (3, 2)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def layer(kind=nn.TransformerEncoderLayer, **options):
    return kind(6, 3, 7, **{"dropout": 0.0, "batch_first": True, **options})


def compare(dense, call):
    model = copy.deepcopy(dense)
    plan = auto_plan(model)
    shard_module(model, plan)
    held = sum(getattr(p, "local_tensor", p.detach)().nbytes for p in model.parameters())
    assert held == plan.bytes_per_rank[torch.distributed.get_rank()]
    outputs = []
    for each in (model, dense):
        torch.manual_seed(1)
        outputs.append(call(each))
        (outputs[-1] * torch.randn(outputs[-1].shape)).sum().backward()
    assert_close(*outputs)
    assert_same_gradients(model, dense)
    return model


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize(
    ("build", "sums"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 7), nn.GELU(), nn.Linear(7, 2), nn.Linear(2, 2)), 1),
        (lambda: nn.Sequential(nn.Linear(6, 10), nn.GLU(), nn.Linear(5, 2)), 1),
        (Gated, 1),
        (Fused, 1),
        (layer, 2),
        (lambda: layer(batch_first=False, norm_first=True, bias=False), 2),
    ],
)
def test_a_block_takes_one_all_reduce_each_way(build, sums):
    x = torch.randn(2, 5, 6, requires_grad=True)
    model = compare(build(), lambda model: model(x))
    with assert_collectives(all_reduce=sums):
        output = model(x)
    with assert_collectives(all_reduce=sums):
        output.sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options", [{}, {"kdim": 4, "vdim": 4}, {"add_bias_kv": True, "add_zero_attn": True}]
)
def test_attention_with_masks_and_weights(options):
    x, memory = torch.randn(5, 2, 6), torch.randn(3, 2, options.get("kdim", 6))
    padding = torch.tensor([[False, False, True], [False] * 3])

    def call(model):
        output, weights = model(x, memory, memory, key_padding_mask=padding)
        return torch.cat([output.flatten(), weights.flatten()])

    assert "out_proj.weight" in sharded_names(compare(nn.MultiheadAttention(6, 3, **options), call))


@pytest.mark.ranks(2)
def test_a_whole_transformer_in_training_and_inference():
    dense = nn.Transformer(8, 2, 2, 1, 7, dropout=0.0, batch_first=True)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])

    def call(model):
        return model(x, x, src_key_padding_mask=padding, memory_key_padding_mask=padding)

    model = compare(dense, call)
    expected = call(dense)
    with torch.no_grad():  # where torch would take its fused fast path
        assert_close(call(model.eval()), expected)


@pytest.mark.ranks(2)
def test_fused_weights_are_cut_by_head():
    attention = nn.MultiheadAttention(4, 2)
    attention.in_proj_bias.data = torch.arange(12.0)
    shard_module(attention, auto_plan(attention))
    expected = [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]][torch.distributed.get_rank()]
    assert attention.in_proj_bias.local_tensor().tolist() == expected


@pytest.mark.ranks(2)
def test_a_tied_table_from_the_meta_device_stays_one_parameter():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
        model[1].weight = model[0].weight
    shard_module(model, auto_plan(model))
    (weight,) = model.parameters()
    assert len(weight.local_tensor()) == [3, 2][torch.distributed.get_rank()]
    whole = shardplug.full_tensor(weight)
    assert_close(model(torch.arange(5)), whole @ whole.T)


@pytest.mark.ranks(3)
def test_tables():
    ids = torch.tensor([[0, 4, 1], [3, 3, 2]])
    for table in (nn.Embedding(5, 2, padding_idx=3), nn.EmbeddingBag(5, 2, mode="max")):
        assert sharded_names(compare(table, lambda model: model(ids))) == ["weight"]


@pytest.mark.ranks(2)
def test_by_name():
    model = nn.Sequential(layer(), nn.Linear(6, 2))
    with pytest.raises(ValueError, match="'attention' finds nothing to split in a Linear"):
        shard_module(model, ShardingPlan({"1": "attention"}))
    shard_module(model, ShardingPlan({"0": "transformer-layer", "1": "linear"}))
    assert {"0.linear2.weight", "1.weight"} < set(sharded_names(model))


def test_a_lone_linear_is_split_if_it_is_large_or_memory_is_short():
    assert not auto_plan(nn.Linear(10, 4), world_size=2).plan
    assert auto_plan(nn.Linear(10, 4), world_size=2, memory_per_rank=100).bytes_per_rank == [96] * 2
    assert auto_plan(nn.Linear(1024, 1024, device="meta"), world_size=2).plan


def test_what_cannot_be_split_well_stays_whole():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    for model in (
        nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)),
        nn.Sequential(normed, nn.Linear(4, 4)),
        nn.Embedding(4, 4, sparse=True),
    ):
        plan = auto_plan(model, world_size=2)
        assert (plan.plan, list(plan.notes)) == ({}, list(dict(model.named_parameters())))
