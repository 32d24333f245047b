import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor, shard_module


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 5), nn.Linear(5, 4)

    def forward(self, x):
        h = self.up(self.norm(x).sin())
        # A local shape, a local sum or a sum left pending would each give another number.
        h = h.relu() / h.shape[-1] + h.sum(-1, keepdim=True)
        return (x + self.down(h)).cos() + full_tensor(h).mean()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_a_compiled_model_trains_as_the_dense_one():
    dense, graphs = nn.Sequential(Block(), Block()).double(), []
    rows, columns = (ChunkShardingSpec(dim, [0, 1]) for dim in (0, 1))
    plan = ShardingPlan({"*.up.*": rows, "*.down.weight": columns})
    sharded = shard_module(copy.deepcopy(dense), plan)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(sharded, backend=backend)
    for rows in (3, 6):
        x = torch.randn(rows, 4).double()
        for model in (dense, compiled):
            model.zero_grad()
            model(x).pow(2).mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        torch.testing.assert_close(compiled(x), dense(x))
    assert any("layer_norm" in graph.code for graph in graphs)  # the plain parts were compiled
    x = shardplug.randn(ChunkShardingSpec(0, [0, 1]), 3, 4)
    softmax = torch.compile(lambda x: x.exp() / x.exp().sum(0), backend=backend)
    torch.testing.assert_close(full_tensor(softmax(x)), full_tensor(x).softmax(0))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_plain_code_through_the_wrapped_methods_still_compiles_whole():
    def plain(x, y):
        x.register_hook(lambda grad: grad * 2)
        transformed = torch.vmap(torch.sin)(y) + torch.func.grad(torch.sum)(y)
        return Square.apply(x) + x.data + layers[:1][0](transformed)

    shardplug.group_of()
    layers = nn.ModuleList([nn.Identity()])  # a slice of it registers modules
    x, y = torch.randn(3, requires_grad=True), torch.randn(3)
    out = torch.compile(plain, backend="eager", fullgraph=True)(x, y)
    torch.testing.assert_close(out, x * x + x + y.sin() + 1)


def test_the_compiler_is_told_when_it_is_imported_and_not_before():
    program = """
import sys, shardplug, torch
sharded = shardplug.ShardedTensor
assert "torch._dynamo" not in sys.modules
import torch._dynamo
assert sharded in torch._dynamo.config.nontraceable_tensor_subclasses
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
