"""Random chains of ops on random layouts give dense's values and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardplug import EnumerableShardingSpec, ShardMetadata, full_tensor
from shardplug.testing import RankPool, assert_equals_dense


def dim(x, n):
    return n % x.ndim


def refactored(x, n):
    sizes = [size for size in range(1, x.numel() + 1) if x.numel() % size == 0]
    return x.reshape(sizes[n % len(sizes)], -1)


def written(x, view):
    x = x * 1
    view(x).mul_(-2)
    return x


def assigned(x, y, n):
    x = x * 1
    x[n % len(x) :] = y.mean()
    return x


def like(x, y):
    """The second input, with its layout scrambled into the shape of `x`."""
    return y.flatten().repeat(math.ceil(x.numel() / y.numel()))[: x.numel()].reshape(x.shape)


def fresh(x, n):
    """A result that is not a view in dense torch, so that it can be written. Some are partial."""
    makers = [
        lambda x: x * 1,
        lambda x: x.to(torch.complex128).real.clone(),
        lambda x: torch.cat([x, x], dim(x, n)),
        lambda x: x.flip(dim(x, n)),
        lambda x: x.sum(dim(x, n), keepdim=True),
        lambda x: x.roll(1),
        lambda x: F.pad(x, (1, 0)),
        lambda x: x.cumsum(dim(x, n)),
    ]
    return makers[n](x)


def hooked(x, hook):
    x.register_hook(hook)
    return x


def with_data(x, change):
    x.data = change(x.data)
    return x


def with_data_written(x):
    x.data.mul_(-2)
    return x


def set_to(x, change):
    with torch.no_grad():
        return x.set_(change(x.detach()))


def made_in(mode, x, n):
    with mode():
        return fresh(x, n)


def first_read_in(mode, x):
    """A pending sum is taken by its first use, whose grad mode must not matter."""
    with mode():
        x.abs()
    return x


def small_integers(x):
    """No sum of a few of these is rounded, so half precision gives one answer in any order."""
    return (x * 1.37 + 0.123).floor().clamp(-2, 2)


def in_half(work, x, y, n):
    if x.numel() > 60:
        return x
    dtype = torch.float16 if n % 2 else torch.bfloat16
    weight = like(x.new_empty(3, x.shape[-1]), y)
    x, weight = ((small_integers(v.detach()) + (v - v.detach())).to(dtype) for v in (x, weight))
    return hooked(work(x, weight).double(), small_integers) / 8


def cancelling(x, weight):
    """Terms that overflow float16, in a sum that is zero."""
    ones = x.detach().abs().clamp(1, 1)
    large = torch.cat([ones * 8192, ones * -8192], -1)
    return x + F.linear(large, torch.ones(1, large.shape[-1], dtype=x.dtype)) * 16


# Each step takes the running value, the second input and a number, and keeps at least one dim.
STEPS = {
    "tanh": lambda x, y, n: x.tanh(),
    "scale": lambda x, y, n: x * (n - 3.5),
    "add": lambda x, y, n: x + like(x, y),
    "broadcast": lambda x, y, n: x * like(x, y).mean(dim(x, n), keepdim=True),
    "add in place": lambda x, y, n: (x * 1).add_(like(x, y)),
    "where": lambda x, y, n: torch.where(like(x, y) > 0, x, -x.detach()),
    "transpose": lambda x, y, n: x.transpose(dim(x, n), -1),
    "contiguous": lambda x, y, n: x.contiguous(),
    "reshape": lambda x, y, n: refactored(x, n),
    "flatten": lambda x, y, n: x.flatten(dim(x, n)),
    "unsqueeze": lambda x, y, n: x.unsqueeze(dim(x, n)),
    "expand": lambda x, y, n: x.expand(2, *x.shape),
    "slice": lambda x, y, n: x[..., n % x.shape[-1] :: 1 + n % 3],
    "select": lambda x, y, n: torch.atleast_1d(x.select(dim(x, n), -1)),
    "index": lambda x, y, n: x[torch.tensor([n % len(x), 0, -1])],
    "chunk": lambda x, y, n: x.chunk(2, dim(x, n))[-1],
    "cat": lambda x, y, n: torch.cat([x, like(x, y)], dim(x, n)),
    "flip": lambda x, y, n: x.flip(dim(x, n)),
    "pad": lambda x, y, n: F.pad(x, (n % 2, 1)),
    "sum": lambda x, y, n: torch.atleast_1d(x.sum(dim(x, n))),
    "mean": lambda x, y, n: x.mean(dim(x, n), keepdim=True),
    "logsumexp": lambda x, y, n: x.logsumexp(dim(x, n), keepdim=True),
    "softmax": lambda x, y, n: x.softmax(dim(x, n)),
    "cumsum": lambda x, y, n: x.cumsum(dim(x, n)),
    "layer_norm": lambda x, y, n: F.layer_norm(x, x.shape[-1:], eps=0.1),
    "linear": lambda x, y, n: F.linear(x, like(x.new_empty(3, x.shape[-1]), y)),
    "gram": lambda x, y, n: torch.atleast_2d(x) @ torch.atleast_2d(x).mT,
    "write a slice": lambda x, y, n: written(x, lambda x: x[..., n % x.shape[-1] :]),
    "write a row": lambda x, y, n: written(x, lambda x: x.transpose(0, -1)[-1]),
    "write a reshape": lambda x, y, n: written(x.contiguous(), lambda x: refactored(x, n)[0]),
    "assign": assigned,
    "hook": lambda x, y, n: hooked(x, lambda grad: grad.cumsum(dim(grad, n))),
    "hook that moves": lambda x, y, n: hooked(x, lambda grad: grad.roll(n) - grad.mean()),
    "hook, then write": lambda x, y, n: hooked(fresh(x, n), torch.neg).relu_(),
    "roll data": lambda x, y, n: with_data(fresh(x, n), lambda data: data.roll(n)),
    "other data": lambda x, y, n: with_data(fresh(x, n), lambda data: like(data, y.detach()) * 1),
    "write data": lambda x, y, n: with_data_written(fresh(x, n)),
    "set_": lambda x, y, n: set_to(fresh(x, n), lambda data: data.roll(n)),
    "set_ a constant": lambda x, y, n: (
        x * set_to(torch.empty_like(x), lambda _: full_tensor(x) * 1)
    ),
    "no_grad": lambda x, y, n: made_in(torch.no_grad, x, n).add_(fresh(x, n)),
    "inference": lambda x, y, n: made_in(torch.inference_mode, x, n).clone() * fresh(x, n),
    "read in no_grad": lambda x, y, n: first_read_in(torch.no_grad, fresh(x, n)),
    "read in inference": lambda x, y, n: first_read_in(torch.inference_mode, fresh(x, n)),
    "detach_": lambda x, y, n: fresh(x, n).detach_() * fresh(x, n),
    "half linear": lambda x, y, n: in_half(lambda x, w: F.linear(x, w) * 4, x, y, n),
    "half sum": lambda x, y, n: in_half(lambda x, w: x.sum(dim(x, n), True) / 2 + x, x, y, n),
    "half terms that cancel": lambda x, y, n: in_half(cancelling, x, y, n),
}


@st.composite
def layouts(draw, shape, ranks):
    """Any cuts and owners along one dim, and now and then along two."""
    boxes = [([0] * len(shape), list(shape))]
    for along in draw(st.sets(st.sampled_from(range(len(shape))), min_size=1, max_size=2)):
        cuts = sorted(draw(st.lists(st.integers(0, shape[along]), max_size=3)))
        boxes = [
            ([*at[:along], a, *at[along + 1 :]], [*size[:along], b - a, *size[along + 1 :]])
            for at, size in boxes
            for a, b in zip([0, *cuts], [*cuts, shape[along]], strict=True)
        ]
    owners = st.integers(0, ranks - 1)
    return EnumerableShardingSpec([ShardMetadata(*box, draw(owners)) for box in boxes])


def check(shapes, specs, steps):
    def chain(x, y):
        for name, n in steps:
            x = STEPS[name](x, y, n) if x.numel() < 2000 else x
        return x

    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    assert_equals_dense(chain, *inputs, specs=[specs], rtol=1e-7, atol=1e-7)


@pytest.fixture(scope="module", params=[2, 3, 4])
def pool(request):
    with RankPool(request.param) as pool:
        yield pool


@settings(
    max_examples=120,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_chains(pool, data):
    shapes = [data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)) for _ in range(2)]
    specs = [data.draw(layouts(shapes[0], pool.world_size))]
    specs.append(data.draw(st.none() | layouts(shapes[1], pool.world_size)))
    step = st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 7))
    pool.run(check, shapes, specs, data.draw(st.lists(step, min_size=2, max_size=7)))
