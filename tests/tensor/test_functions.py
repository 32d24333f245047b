"""Custom autograd Functions, however they are written and called."""

import subprocess
import sys

import pytest
import torch

import shardplug
from shardplug import ChunkShardingSpec
from shardplug.testing import assert_equals_dense


class Normalising(torch.autograd.Function):
    """Its gradient is wrong wherever `backward` sees only a shard."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


class Inheriting(Normalising):
    pass


class WithSetup(Normalising):
    @staticmethod
    def forward(x, scale=2.0):
        return x * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.saved_tensors[0].norm() / grad.norm(), None


class OnTheClass(Normalising):
    factor = 3

    @classmethod
    def forward(cls, ctx, x):
        return x * cls.factor


class Passing(Normalising):
    @staticmethod
    def forward(ctx, x):
        return x


class Doubling(Normalising):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("kind", [Normalising, Inheriting, WithSetup, OnTheClass, Passing])
def test_backward_sees_the_whole_gradient(kind):
    assert_equals_dense(lambda x: kind.apply(x * 1), torch.randn(5, 2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [Passing, Doubling])
def test_an_input_that_is_returned_under_no_grad_stays_sharded(kind):
    def call(x):
        y = x * 1
        with torch.no_grad():
            out = kind.apply(y)
        assert not out.requires_grad
        return out * x

    assert_equals_dense(call, torch.randn(5, 2))


@pytest.mark.ranks(2)
def test_an_input_cannot_be_marked_non_differentiable():
    class Stopping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_non_differentiable(x)
            return x

    x = shardplug.ones(ChunkShardingSpec(0, [0, 1]), 3, requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"return its detach\(\)"):
        Stopping.apply(x)
    assert Stopping.apply(x.detach()).shape == (3,)


@pytest.mark.ranks(2)
def test_forward_can_still_be_read_called_and_replaced():
    class Scaling(Normalising):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    before, x = Scaling.forward, shardplug.ones(ChunkShardingSpec(0, [0, 1]), 3)
    assert Scaling.apply(x).sum() == 6
    assert Scaling.forward is before and before(None, 4) == 8
    Scaling.forward = staticmethod(lambda ctx, x: x * 5)
    assert_equals_dense(Scaling.apply, torch.randn(5, 2))


BOUND_EARLY = """
import torch

class Normalising(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad / grad.norm())

normalising = Normalising.apply
normalising(torch.ones(1))

import shardplug

x = shardplug.ones(shardplug.ChunkShardingSpec(0, [0, 1]), 4, requires_grad=True)
normalising(x).sum().backward()
torch.testing.assert_close(x.grad.tolist(), [0.5] * 4, rtol=1e-6, atol=0)
"""


def test_apply_may_be_bound_before_shardplug_is_imported(tmp_path):
    (script := tmp_path / "script.py").write_text(BOUND_EARLY)
    run = [sys.executable, "-m", "shardplug", "run", "-n", "2", script]
    subprocess.run(run, check=True, timeout=120)
