"""Sequence and context parallelism, on a small decoder. tests/mesh_slow has transformers'."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tests.parallel.token_helpers import assert_trains_alike, saved_bytes, spread
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug_parallel import Context, Sequence

pytestmark = pytest.mark.filterwarnings("error::shardplug.errors.FallbackWarning")
WIDTH = 12


class Attention(nn.Module):
    head_dim = 2

    def __init__(self, dropout):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, n) for n in (WIDTH, 6, 6))
        self.out, self.dropout = nn.Linear(WIDTH, WIDTH), dropout

    def forward(self, x, mask):
        q, k, v = (f(x).unflatten(2, (-1, 2)).transpose(1, 2) for f in (self.q, self.k, self.v))
        out = F.scaled_dot_product_attention(
            q, k, v, mask, self.dropout, is_causal=mask is None, enable_gqa=True
        )
        return self.out(out.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])
        self.attention = Attention(dropout)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 31), nn.GELU(), nn.Linear(31, WIDTH))

    def forward(self, x, mask=None):
        x = x + F.dropout(self.attention(self.norms[0](x), mask), self.attention.dropout)
        return x + self.mlp(self.norms[1](x))


class Decoder(nn.Module):
    def __init__(self, dropout=0.0, checkpointing=False):
        super().__init__()
        self.layers = nn.ModuleList([Layer(dropout), Layer(dropout)])
        self.checkpointing = checkpointing

    def forward(self, x, padding=None):
        mask, length = None, x.shape[1]
        if padding is not None:
            mask = torch.ones(length, length, dtype=torch.bool).tril() & padding[:, None, None]
        for layer in self.layers:
            if self.checkpointing:
                x = checkpoint(layer, x, mask, use_reentrant=False)
            else:
                x = layer(x, mask)
        return x.square().mean()


MESHES = {
    "context": {"context": 4},
    "context and data": {"context": 2, "data": 2},
    "context and tensor": {"context": 2},
    "sequence": {"sequence_parallel": True},
    "sequence and data": {"sequence_parallel": True, "data": 2},
    "sequence and context": {"sequence_parallel": True, "context": 2},
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("options", [{}, {"dropout": 0.2, "checkpointing": True}], ids=str)
def test_a_step_equals_dense(mesh, options):
    dense = Decoder(**options)
    model = spread(dense, **MESHES[mesh])
    for batch, length in ((3, 7), (1, 3), (2, 1)):
        x, padding = torch.randn(batch, length, WIDTH), torch.rand(batch, length) < 0.7
        for inputs in ((x,), (x, padding)):
            assert_trains_alike(model, dense, lambda each, inputs=inputs: each(*inputs))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("length", [2, 301])
def test_a_block_takes_one_gather_and_one_reduce_scatter_each_way(length):
    layer = spread(Decoder(), sequence_parallel=True).layers[0]
    layer.requires_grad_(False)  # the norms' weights are whole, so their gradients are summed too
    x = layer(torch.randn(2, length, WIDTH)).requires_grad_()
    assert shardplug.layout_of(x).dim == 1
    with shardplug.count_collectives() as forward:
        out = layer(x)
    with shardplug.count_collectives() as backward:
        out.backward(out.detach())
    assert forward.kinds == backward.kinds == {"all_gather": 2, "reduce_scatter": 2}
    assert shardplug.layout_of(out).cuts == shardplug.layout_of(x).cuts


@pytest.mark.ranks(4)
@pytest.mark.parametrize("padded", [False, True])
def test_a_rank_keeps_nothing_of_the_other_ranks_tokens(padded):
    model, whole = Context().shard(Decoder()), Decoder()
    inputs = [torch.randn(2, 64, WIDTH), *[torch.rand(2, 64) < 0.7] * padded]
    kept = [saved_bytes(each, lambda each: each(*inputs)) for each in (model, whole)]
    assert kept[0] <= kept[1] / 4 + 64


@pytest.mark.ranks(2)
def test_the_sharders_work_by_themselves_and_on_a_copy():
    dense, x = Decoder(), torch.randn(2, 5, WIDTH)
    model = copy.deepcopy(dense)
    with pytest.raises(ValueError, match="builds on tensor parallelism"):
        Sequence().shard(model)
    Sequence().shard(shardplug.shard_module(model, shardplug.auto_plan(model)))
    for each in (model, Context().shard(copy.deepcopy(dense))):
        assert_trains_alike(copy.deepcopy(each), dense, lambda each: each(x))
