"""A plain tensor that is handed a sharded or partial value takes all of it."""

import copy
import json
import pickle
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from tests.sharding.helpers import split
from torch import nn
from torch.autograd import Variable

from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor, shard_module
from shardplug.testing import assert_equals_dense

ROOT = Path(__file__).parents[2]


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


def jagged(x):
    return torch.nested.nested_tensor([x, x], layout=torch.jagged).values()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "take",
    [
        lambda x: torch.nested.nested_tensor([x, x[1:]]).unbind(),
        lambda x: torch.nested.nested_tensor(tensor_list=[x], dtype=torch.float64).unbind(),
        lambda x: torch.ones(1).new(x) * 2,
        lambda x: (torch.ones(1).new(x).mul_(2), x),
        lambda x: torch.ones(1).double().new_tensor(data=x),
        lambda x: (Variable(x).mul_(2), x.detach()),
        lambda x: Variable(data=x, requires_grad=True).detach(),
    ],
)
def test_a_new_tensor_has_the_whole_value(take):
    warnings.filterwarnings("ignore", "The PyTorch API of nested|To copy construct")
    assert_equals_dense(take, torch.randn(4, 2) * 9, limit=6)
    assert_equals_dense(lambda x: take(x.sum(0)), torch.randn(2, 4, 2) * 9, limit=6)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "take",
    [
        jagged,
        lambda x: torch.nested.as_nested_tensor([x, x], layout=torch.jagged).values(),
        lambda x: torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 4])).values(),
        lambda x: torch.nn.functional.linear(
            torch.nested.nested_tensor([torch.ones(3, 2)], layout=torch.jagged), x
        ).values(),
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
        lambda x: torch.from_dlpack(torch.to_dlpack(x)),
    ],
)
def test_what_would_keep_the_memory_takes_a_sum_and_refuses_a_shard(take):
    terms = torch.randn(2, 4, 2)
    torch.testing.assert_close(full_tensor(take(split(terms).sum(0))), take(terms.sum(0)))
    with pytest.raises(TypeError, match=r"only this rank's part.*full_tensor"):
        take(split(terms[0]))


def test_every_call_that_bypasses_dispatch_is_in_the_docs():
    run = [sys.executable, "-W", "ignore", "-m", "tests.tensor.bypasses"]
    output = subprocess.run(run, stdout=subprocess.PIPE, timeout=300, cwd=ROOT, check=True).stdout
    # Each family of calls, and the member by which the docs name it.
    listed = {
        r"torch\.tensor|torch\.Tensor\.new(_tensor)?": "torch.tensor",
        r"torch\.as_tensor": "torch.as_tensor",
        r"torch\.asarray": "torch.asarray",
        r"torch\.(sparse\.)?\w*Tensor": "torch.Tensor",
        r"torch\.sparse_\w+_tensor": "torch.sparse_coo_tensor",
    }
    found = json.loads(output)
    assert [name for name in found if not re.fullmatch("|".join(listed), name)] == []
    exceptions = (ROOT / "docs/concepts.md").read_text().partition("## Exceptions")[2]
    for pattern, name in listed.items():
        assert f"`{name}" in exceptions and any(re.fullmatch(pattern, each) for each in found)


class Subclass(torch.Tensor):
    pass


def uses_wrapped_attributes(x):
    z = torch.complex(x, x * 2)
    y = x.new_tensor([1.0, 2.0]) + torch.Tensor.new_tensor(x, [3.0, 4.0]) + x.new(x)
    x.data = x * 2
    return y + z.real + z.imag + x


def writes_in_place(x):
    z = torch.complex(x, x)
    z.real = x * 3
    return (z * 2).real + x.set_(x + 1)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
@pytest.mark.parametrize("call", [uses_wrapped_attributes, writes_in_place])
def test_plain_programs_compile_as_before(kind, call):
    warnings.filterwarnings("ignore", "Dynamo does not know")
    torch.compiler.reset()
    compiled = torch.compile(call, backend="eager", fullgraph=call is uses_wrapped_attributes)
    results = [each(torch.tensor([1.0, 2.0]).as_subclass(kind)) for each in (compiled, call)]
    assert torch.equal(*results)


def makes_a_tensor(x):
    return x.new_zeros([2]).set_(x) + x.data


@pytest.mark.ranks(1)
def test_plain_programs_trace_and_pickle_as_before():
    warnings.filterwarnings("ignore", "`torch.jit.script` is")
    x, heard = torch.ones(2), []

    class Listening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            heard.append(func)
            return func(*args, **(kwargs or {}))

    with Listening():
        x.new_tensor([1]), x.new(2)
    assert heard[0] is torch._C.TensorBase.new_tensor and heard[1] is torch._C.TensorBase.new
    with torch.device("meta"):
        assert torch.tensor([1]).is_meta and x.new_tensor([1]).is_cpu
    for trace in (torch.jit.script, torch.fx.symbolic_trace):
        assert trace(makes_a_tensor)(x).tolist() == [2, 2]
    for func in (torch.Tensor.set_, torch.Tensor.new, torch.to_dlpack, Variable):
        assert pickle.loads(pickle.dumps(func)) is func
