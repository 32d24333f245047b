"""`verify` on a 2 x 2 mesh passes right programs, and finds each kind of fault."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from tests.mesh.meshes import assert_like_dense, axes, cut, randn
from tests.verify.helpers import scaled_gradient
from torch import nn

import shardplug
from shardplug import from_layout, layout_of, pending_groups, sharded_op, verify
from shardplug.errors import FallbackWarning, MismatchError, VerificationError
from shardplug_debug._verify.team import leads

pytestmark = pytest.mark.ranks(4)


def plug(op, function, mesh=True):
    shardplug.register_plugin(sharded_op(op, priority=1, mesh=mesh)(function), "wrong")


def backward(*outputs):
    sum(shardplug.full_tensor(x).sin().sum() for x in outputs).backward()


@pytest.mark.parametrize(
    ("inputs", "weights"),
    [((0, None), (None, 0)), ((0, 1), (None, 1)), ((0, 0), (None, None)), ((1, 1), (0, 1))],
)
def test_right_calls_are_all_compared(inputs, weights):
    x, weight, bias = cut(randn(5, 7), inputs, "strided"), cut(randn(3, 7), weights), randn(3)
    with verify() as report:
        backward(F.linear(x, weight, bias).tanh())
    assert report.forward == report.backward >= 1 and not report.skipped


def test_a_cut_sum_stays_pending():
    x, weight = cut(randn(5, 7), (0, 1)), cut(randn(3, 7), (None, 1))
    with verify() as report:
        y = F.linear(x, weight)
    assert (report.forward, pending_groups(y)) == (1, (axes()[1],))


@pytest.mark.parametrize("kind", ["uneven", "empty", "strided"])
@pytest.mark.parametrize("checking", [verify, contextlib.nullcontext])
def test_cut_sums_that_are_reshaped_and_added_stay_right(kind, checking):
    def program(x, one, other):
        first = F.linear(x, one)
        total = first.view(5, 2, 2) + F.linear(x, other).reshape(5, 2, 2)
        return (total.tanh().view(5, 4) * first) @ F.linear(x, other).reshape(4, 5)

    dense = [randn(5, 7), randn(4, 7), randn(4, 7) * 2]
    dims = (0, 1), (None, 1), (None, 1)
    with checking():
        assert_like_dense(
            program, dense, [cut(*pair, kind) for pair in zip(dense, dims, strict=True)]
        )


def test_weights_that_share_a_gather_are_each_compared():
    x, weights = cut(randn(5, 7), (0, 0)), [cut(randn(n, 7), (None, 0)) for n in (3, 4)]
    for weight in weights:
        shardplug.set_role(weight, axes()[1], "compute")
    with verify() as report, shardplug.count_collectives() as count:
        backward(*(F.linear(x, weight) for weight in weights))
    assert count.kinds["reduce_scatter"] == 1
    assert report.forward == report.backward == 2 and not report.skipped


def on_the_last_line(function):
    """An elementwise op that applies `function` only at the end of the outer axis."""

    def op(input):
        local = input.local_tensor().tanh()
        return from_layout(function(local) if axes()[0].rank else local, layout_of(input))

    return op


@pytest.mark.parametrize(
    ("fault", "direction"),
    [(lambda x: x * 1.01, "forward"), (lambda x: scaled_gradient(x, 1.01), "backward")],
)
def test_a_fault_on_one_line_raises_on_every_rank(fault, direction):
    x = cut(randn(5, 7), (0, 1))
    plug(torch.tanh, on_the_last_line(fault))
    with pytest.raises(VerificationError, match=f"in the {direction} pass") as caught, verify():
        backward(x.tanh())
    assert "On rank 2 (and on rank 3)" in str(caught.value)
    assert f"dim 1 over ({axes()[1].ranks[0]}," in str(caught.value)


def test_a_gradient_that_is_summed_over_only_one_axis_is_found():
    def mul(input, other):
        scale = shardplug.replicated(other, axes()[1])
        return from_layout(input.local_tensor() * scale, layout_of(input))

    plug(torch.mul, mul)
    with pytest.raises(VerificationError, match="the gradient of operand 1"), verify():
        backward(torch.mul(cut(randn(5, 7), (0, 1)), randn(1)))


def test_an_error_says_that_axes_were_gathered():
    plug(torch.tanh, lambda input: input.sin(), mesh=False)
    x = cut(randn(5, 7), (0, 1))
    failing = pytest.raises(VerificationError, match="with all axes but one gathered")
    with pytest.warns(FallbackWarning), failing, verify():
        x.tanh()


def test_replicas_that_differ_are_found():
    x, y = cut(randn(5, 7), (0, None)), cut(randn(5, 7) + axes()[0].rank, (None, 1))
    with pytest.raises(MismatchError, match="operand 1, which is replicated over"), verify():
        x + y


def test_one_rank_of_a_mesh_reports():
    assert shardplug.group_of().exchange(leads(axes())) == [True, False, False, False]


@pytest.mark.parametrize(
    "options",
    [{"data": 4}, {"data": 2, "tensor": 2}, {"data": 2, "context": 2, "fully_shard": True}],
)
def test_a_training_step_under_parallelize(options):
    model = nn.Sequential(nn.Linear(8, 33), nn.GELU(), nn.Linear(33, 8), nn.LayerNorm(8))
    shardplug.parallelize(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with verify() as report:
        for _ in range(2):
            model(torch.randn(3, 2, 8)).square().mean().backward()
            optimizer.step()
    assert report.forward >= report.backward >= 8 and not report.skipped
