"""Numbers given as tensors or NumPy scalars, and other things that a cached decision may miss."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tests.sharding.helpers import split
from tests.tensor.test_cache import use
from torch import Tensor

import shardplug
from shardplug import rules
from shardplug.testing import assert_equals_dense

CALLS = {
    "pool": lambda x, n: F.adaptive_avg_pool1d(x, n(2)),
    "pool in Python": lambda x, n: F.adaptive_max_pool2d(x, (n(1), n(2))),
    "softmax": lambda x, n: (x.softmax(n(1)), F.log_softmax(x, dim=n(1))),
    "cat": lambda x, n: (torch.cat([x, x], n(1)), torch.stack([x, x], dim=n(0))),
    "reductions": lambda x, n: (x.sum(n(1)), x.amax([n(0)]), x.max(n(1), True), x.var(n(0))),
    "sorts": lambda x, n: (x.topk(n(1), n(0)), x.sort(n(1)), x.kthvalue(n(1), n(1))),
    "views": lambda x, n: (x.transpose(n(0), 2), x.chunk(n(1), n(1)), x.expand(n(1), 3, 2, 6)),
    "slices": lambda x, n: (x[n(0) : n(2), :, :: n(1)], x[n(1)], x.narrow(n(1), 0, n(1))),
    "lists": lambda x, n: (x.roll([n(1)], [n(0)]), F.pad(x, [n(1), n(0)]), x.repeat(n(1), 1, 2)),
    "transform": lambda x, n: torch.fft.rfft(x, n(3), n(1)),
    "floats": lambda x, n: (
        x.add(x, alpha=n(0.5)),
        x * n(1.5),
        x ** n(2),
        torch.linalg.norm(x, n(1.0), 0),
    ),
    "resize": lambda x, n: F.interpolate(x, size=n(3)),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("form", [torch.tensor, lambda n: np.array(n)[()]], ids=["tensor", "numpy"])
def test_a_repeated_call_follows_its_numbers(name, form):
    def repeated(x):
        return [CALLS[name](x, lambda n, more=more: form(n + more)) for more in (0, 0, 0, 1)]

    assert_equals_dense(repeated, torch.randn(3, 2, 6), limit=10)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("way", ["C", "Python"])
def test_a_shape_that_a_tensor_sets_is_not_remembered(way, monkeypatch):
    use(way, monkeypatch)
    x = split(torch.arange(36.0).view(3, 2, 6))
    *_, last = [F.adaptive_avg_pool1d(x, k) for k in torch.tensor([2, 2, 3])]
    assert (last.shape, last.mean()) == ((3, 2, 3), 17.5)
    for size in ([1, 2], [1, 2], [1, 2], [2, 3]):
        pooled = F.adaptive_avg_pool2d(x, list(torch.tensor(size).split(1)))
        assert (pooled.shape, pooled.mean()) == ((3, *size), 17.5)


@pytest.mark.ranks(2)
def test_flags_and_sharded_elements_are_read_as_numbers():
    def calls(x):
        dims = (x.detach()[:, 0] * 0).long() + 1
        flagged = [
            F.relu(y := x * 1, inplace=flag) is y for flag in (np.False_, torch.tensor(True))
        ]
        return F.softmax(x, dim=dims[0]), F.pad(x, [1, 0], value=dims[-1]), flagged

    assert_equals_dense(calls, torch.randn(3, 2))


@torch.library.custom_op("numbers_test::first", mutates_args=())
def first(x: Tensor, count: Tensor, dim: int) -> Tensor:
    return x.narrow(dim, 0, int(count)).clone()


def scaled(x, config):
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(scaled, (x,), x, config)
    return x.softmax(config.dim)


def register(implementation):
    shardplug.register_plugin(types.SimpleNamespace(served=implementation), "numbers")


@pytest.mark.ranks(2)
def test_a_custom_op_whose_tensor_sets_its_shape():
    def repeated(x):
        calls = [(2, 1), (2, 1), (2, 1), (3, 1), (2, 0)]
        return [first(x, torch.tensor(count), torch.tensor(dim)) for count, dim in calls]

    register(rules.along(first, "dim"))
    assert_equals_dense(repeated, torch.randn(3, 4), gradients=False)


class Config:
    dim = 0


@pytest.mark.ranks(2)
def test_an_argument_that_changes_between_calls():
    def describe(x, config):
        labels = [None if dim == config.dim else dim for dim in range(x.ndim)]
        return rules.Dims({x: labels}, labels)

    def repeated(x):
        config = Config()
        before = [scaled(x, config) for _ in range(3)]
        config.dim = 1
        return before, scaled(x, config)

    register(rules.labelled(scaled, describe))
    assert_equals_dense(repeated, torch.randn(3, 4))


@pytest.mark.ranks(2)
def test_a_list_that_changes_after_its_call():
    def plan(input, dims):
        layout = shardplug.layout_of(input)
        meta = layout.meta().permute(dims)
        target = shardplug.Layout(meta.shape, dims.index(layout.dim), layout.split, meta.stride())
        return rules.View(target, Tensor.permute, dims)

    register(rules.view(torch.permute, plan))
    x, order = split(torch.arange(6).view(3, 2)), [1, 0]
    torch.permute(x, order)
    order.reverse()
    assert torch.permute(x, [1, 0]).tolist() == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.ranks(2)
def test_a_repeated_call_follows_autocast_and_the_default_dtype():
    def calls(x, w):
        return F.linear(x, w), x.int() / 2, x.int().sin(), x.int().sum(0) * 0.5

    def repeated(x, w):
        results = [calls(x, w) for _ in range(3)]
        with torch.autocast("cpu"):
            results.append(calls(x, w))
        torch.set_default_dtype(torch.float64)
        try:
            return results, calls(x, w)
        finally:
            torch.set_default_dtype(torch.float32)

    assert_equals_dense(repeated, torch.randn(3, 4), torch.randn(2, 4), gradients=False, limit=12)
