"""A result is a view exactly where dense torch's is, since hooks and writes depend on it."""

import pytest
import torch
import torch.nn.functional as F
from tests.ops.helpers import aliasing
from tests.sharding.helpers import split
from torch import Tensor, nn

import shardplug
from shardplug import ShardingPlan, full_tensor, rules
from shardplug.testing import assert_equals_dense

WEIGHT, BIAS = torch.linspace(-1, 2, 12).view(3, 4), torch.tensor([1.0, -2, 3])
OPS = {
    "cast": lambda x: x.double(),
    "cast to a format": lambda x: x.to(torch.float64, memory_format=torch.contiguous_format),
    "flip": lambda x: x.flip(0, 2),
    "rot90": lambda x: x.rot90(),
    "roll": lambda x: x.roll(1, 0),
    "cat": lambda x: torch.cat([x, x]),
    "cumsum": lambda x: x.cumsum(0),
    "sum": lambda x: x.sum(0),
    "total": lambda x: x.sum(),
    "index": lambda x: x[torch.tensor([2, 0])],
    "element": lambda x: x.take(torch.tensor(5)),
    "embedding": lambda x: F.embedding(torch.tensor([2, 0]), x[:, 0]),
    "reshape that copies": lambda x: x.transpose(0, 1).reshape(2, 12),
    "flatten that copies": lambda x: x.mT.flatten(),
    "diag_embed": lambda x: x.diag_embed(),
    "matrix times batch": lambda x: x[0].T[:, :1].expand(4, 2).clone() @ x,
    "several results": lambda x: torch.var_mean(x, 0),
    "gathered": lambda x: full_tensor(x * 2),
    "a sum, gathered": lambda x: full_tensor(x.sum(0)),
    "linear": lambda x: F.linear(x, WEIGHT),
    # In dense torch these are views of a temporary.
    "linear with a bias": lambda x: F.linear(x, WEIGHT, BIAS),
    "ravel that copies": lambda x: x.mT.ravel(),
    "losses": lambda x: F.cross_entropy(x, torch.ones(3, 4, dtype=torch.int64), reduction="none"),
    "einsum": lambda x: torch.einsum("abi,oi->oab", x, WEIGHT),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 0),
    # And these of the input.
    "transpose": lambda x: x.transpose(0, 2),
    "reshape across cuts": lambda x: x.view(4, 6),
    "unsafe_chunk": lambda x: x.unsafe_chunk(2, 2),
}


def hook_then_write(op):
    def run(x):
        results = list(rules.tensors_in(op(x * 1)))
        facts = aliasing(results, x)
        for y in results:
            y.register_hook(torch.neg)
        return [y.mul_(3) for y in results], facts

    return run


def write_after_no_grad(op):
    def run(x):
        with torch.no_grad():
            results = list(rules.tensors_in(op(x * 1)))
        for y in results:
            if not y._is_view():  # torch refuses to write such a view
                y += x.amax()
        return results

    return run


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("use", [hook_then_write, write_after_no_grad])
def test_hooks_and_writes_act_as_in_dense(name, use):
    assert_equals_dense(use(OPS[name]), torch.randn(3, 2, 4), limit=12)


@pytest.mark.ranks(2, 3)
def test_a_hook_on_a_cast_outlives_a_write():
    w = split(torch.ones(2)).requires_grad_()
    y = w.double()
    y.register_hook(lambda grad: -grad)
    y.relu_().sum().backward()
    assert w.grad.tolist() == [-1, -1]


@pytest.mark.ranks(2, 3)
def test_the_output_of_a_root_is_no_view():
    torch.manual_seed(0)
    root, x = nn.Linear(2, 3), torch.ones(4, 2)
    expected, shift = root(x).detach() + 1, torch.ones(3, requires_grad=True)
    spec = shardplug.ChunkShardingSpec(1, shardplug.group_of().ranks)
    shardplug.shard_module(root, ShardingPlan({"weight": spec}))
    with torch.no_grad():
        y = root(x)
    y += shift
    y.register_hook(torch.neg)
    y.mul_(2).sum().backward()
    torch.testing.assert_close(y, expected * 2)
    assert shift.grad.tolist() == [-8] * 3


@pytest.mark.ranks(2)
def test_the_outputs_of_a_root_still_alias_each_other():
    class WithFirstRow(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, y[0]

    root, spec = WithFirstRow(2, 3), shardplug.ChunkShardingSpec(1, [0, 1])
    y, row = shardplug.shard_module(root, ShardingPlan({"weight": spec}))(torch.ones(4, 2))
    row.zero_()
    assert type(y) is Tensor and y[0].tolist() == [0] * 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_a_sharded_output_is_no_view(compiled):
    rows = shardplug.ChunkShardingSpec(0, [0, 1])
    root = nn.Linear(2, 3, bias=False)
    shardplug.shard_module(root, ShardingPlan({"weight": rows}, {} if compiled else {"": rows}))
    if compiled:
        shardplug.compile_module(root, backend="aot_eager")
    for _ in range(2):
        y = root(torch.ones(4, 2))
        y.register_hook(torch.neg)
        assert torch.autograd.grad(y.mul_(2).sum(), root.weight)[0].tolist() == [[-8, -8]] * 3


def by_hand(op, local):
    """Serve `op` as a third party would, by a function of the local tensor."""

    def implementation(input):
        layout = shardplug.layout_of(input)
        return shardplug.from_layout(local(input.local_tensor()), layout)

    class Plugin:
        served = staticmethod(shardplug.sharded_op(op)(implementation))

    shardplug.register_plugin(Plugin(), "by-hand")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("local", [Tensor.sin, lambda x: x.flatten().sin().view(x.shape)])
@pytest.mark.parametrize("use", [hook_then_write, write_after_no_grad])
def test_a_hand_written_op_returns_no_view_of_a_new_tensor(local, use):
    by_hand(torch.sin, local)
    assert_equals_dense(use(torch.sin), torch.randn(3, 2))


@pytest.mark.ranks(2)
def test_a_write_to_a_hand_written_ops_saved_result_is_noticed():
    by_hand(torch.exp, Tensor.exp)
    y = split(torch.ones(3)).requires_grad_().exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(torch.ones(3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tracked", [False, True])
def test_a_hand_written_view_passes_a_write_to_its_base(tracked):
    def write(x, y):
        base = x * 1 if tracked else x.detach().clone()
        torch.real(base).mul_(y)
        return base

    by_hand(torch.real, lambda x: x)
    assert_equals_dense(write, torch.randn(3, 2), torch.randn(3, 2), limit=12)


@pytest.mark.ranks(2)
def test_from_local_and_local_tensor_stay_differentiable_aliases():
    w = torch.ones(2, requires_grad=True)
    piece = w * 1
    x = shardplug.from_local(piece, 0)
    x.float().mul_(2)
    x.local_tensor().mul_(3)
    piece.sum().backward()
    assert piece.tolist() == w.grad.tolist() == [6, 6]


@pytest.mark.ranks(2)
def test_an_array_is_a_copy_that_cannot_be_written():
    x = split(torch.ones(3))
    array = x.numpy()
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 5
    x.add_(1)
    assert (array.tolist(), x.numpy().tolist()) == ([1] * 3, [2] * 3)
