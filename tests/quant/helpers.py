"""Small models, and the dense model that a quantized one stands for."""

import copy

import torch
from tests.sharding.helpers import assert_close
from torch import nn

import shardplug
from shardplug_quant import QuantizedEmbedding, QuantizedLinear

SCHEMES = ["int8", "int4"]
#: Two heads of 16 make a group, and the MLP has 7 groups.
LLAMA = {"hidden_size": 96, "intermediate_size": 224, "num_attention_heads": 6, "head_dim": 16}
LLAMA |= {"num_key_value_heads": 6}


class Gated(nn.Module):
    def __init__(self, width=64, hidden=224):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


def language_model(tied=True):
    model = nn.Sequential(nn.Embedding(19, 64), Gated(), nn.LayerNorm(64), nn.Linear(64, 19))
    if tied:
        model[3].weight = model[0].weight
    return model


def dequantized(model, dense):
    """A copy of the dense model, with the values of the quantized one's weights."""
    dense = copy.deepcopy(dense)
    for path, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear | QuantizedEmbedding):
            dense.get_submodule(path).weight.data = shardplug.full_tensor(layer.dequantize())
    return dense


def sharded(model):
    return shardplug.shard_module(model, shardplug.auto_plan(model))


def assert_same_tensors(model, expected):
    state, wanted = model.state_dict(), expected.state_dict()
    assert state.keys() == wanted.keys()
    for key, x in wanted.items():
        torch.testing.assert_close(shardplug.full_tensor(state[key]), x, rtol=0, atol=0)


def assert_computes_alike(model, expected, *inputs):
    """In both paths: with no gradients, and with those of every parameter that is left to train."""
    with torch.no_grad():
        assert_close(model(*inputs), expected(*inputs))
    for each in (model, expected):
        each.zero_grad()
        each(*inputs).square().mean().backward()
    trained = [(path, x) for path, x in model.named_parameters() if x.requires_grad]
    assert trained
    for path, x in trained:
        assert_close(x.grad, expected.get_parameter(path).grad)


def collectives_in(model, *inputs):
    with torch.no_grad():
        shardplug.full_tensor(model(*inputs))  # a first call also has the ranks compare notes
        with shardplug.count_collectives() as count:
            shardplug.full_tensor(model(*inputs))
    return dict(count.kinds)
