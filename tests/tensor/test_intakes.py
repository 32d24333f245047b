"""A plain tensor that is handed a sharded or partial value takes all of it."""

import copy

import pytest
import torch
from torch import nn

from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor, shard_module
from shardplug.testing import assert_equals_dense


def as_data(plain, value):
    plain.data = value
    return plain * 1


def as_grad(plain, value):
    plain.grad = value
    return plain.grad * 1


def from_a_hook(plain, value):
    plain.register_hook(lambda grad: value)
    return torch.autograd.grad(plain.sum(), plain)


def as_a_seed(plain, value):
    plain.exp().backward(value)
    return plain.grad


def as_grad_outputs(plain, value):
    return torch.autograd.grad(plain.exp(), plain, value)


def from_a_module_hook(plain, value):
    module = nn.Tanh()
    module.register_full_backward_hook(lambda *_: (value,))
    return torch.autograd.grad(module(plain).sum(), plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "take", [as_data, as_grad, from_a_hook, as_a_seed, as_grad_outputs, from_a_module_hook]
)
def test_a_plain_tensor_takes_the_whole_value(take):
    def call(x):
        return take(torch.ones(4, requires_grad=True), x.sum(0))

    specs = [[ChunkShardingSpec(dim, [0, 1])] for dim in (0, 1)]  # a partial value, a sharded one
    assert_equals_dense(call, torch.randn(3, 4), specs=specs, gradients=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("change", [full_tensor, lambda g: g.flip(0), lambda g: g @ g.t() @ g])
def test_a_module_hook_may_return_any_layout(kind, change):
    def call(x):
        module = nn.Tanh()
        getattr(module, f"register_{kind}")(lambda _, grads, *rest: (change(grads[0]),))
        return module(x)

    assert_equals_dense(call, torch.randn(4, 4).double(), limit=6)


@pytest.mark.ranks(2)
def test_a_vector_goes_back_into_sharded_and_plain_parameters():
    dense = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
    plan = ShardingPlan({"*.weight": ChunkShardingSpec(0, [0, 1])})
    sharded = shard_module(copy.deepcopy(dense), plan)
    for model in (dense, sharded):
        vector = nn.utils.parameters_to_vector(model.parameters())
        nn.utils.vector_to_parameters(vector.detach() * 2, model.parameters())
    torch.testing.assert_close(full_tensor(sharded(torch.ones(4))), dense(torch.ones(4)))


@pytest.mark.ranks(1)
def test_other_subclasses_still_see_torchs_own_functions():
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)

    x = torch.ones(1).as_subclass(Watching)
    x.grad = x.data
    assert seen == [torch._C.TensorBase.data.__get__, torch._C.TensorBase.grad.__set__]
