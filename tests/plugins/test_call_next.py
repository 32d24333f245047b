"""An implementation reaches the one that it overrides, and cannot call itself for ever."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import shardplug
from shardplug import ChunkShardingSpec, call_next, rules, sharded_op
from shardplug.errors import FallbackWarning
from shardplug.testing import assert_equals_dense

pytestmark = pytest.mark.ranks(2)


def ones(*shape, dim=0):
    return shardplug.ones(ChunkShardingSpec(dim, [0, 1]), *shape)


def logging(op, log, name, priority=0):
    @sharded_op(op, priority=priority)
    def passes_on(types, args, kwargs, process_group):
        log.append(name)
        return call_next(*args, **kwargs)

    shardplug.register_plugin(passes_on, name)


@pytest.mark.parametrize(
    ("op", "program"),
    [
        (torch.mul, lambda x: 2 * x * x),
        (torch.Tensor.add_, lambda x: x.clone().add_(x, alpha=2)),
        (torch.permute, lambda x: x.permute(1, 0)),
        (torch.Tensor.T, lambda x: x.T),
        (torch.Tensor.view, lambda x: x.view(1, 3, 4)),
        (torch.split, lambda x: x.split(2, dim=1)),
        (F.softmax, lambda x: F.softmax(x, 0)),
        (F.linear, lambda x: F.linear(x, x)),
    ],
)
def test_each_implementation_runs_once_in_order(op, program):
    log = []
    logging(op, log, "low")
    logging(op, log, "high", priority=1)
    assert_equals_dense(program, torch.randn(3, 4), limit=5)
    assert log and log == ["high", "low"] * (len(log) // 2)


def test_the_arguments_may_be_of_any_kind():
    @sharded_op(torch.add)
    def add(input, other, *, alpha=1):
        pending = shardplug.PartialTensor.from_local(torch.ones(3))
        plain = call_next(torch.ones(3), 1)
        return call_next(call_next(input, pending), plain, out=torch.empty(3))

    shardplug.register_plugin(add)
    assert (ones(3) + 0).tolist() == [5, 5, 5]


def test_the_next_one_may_use_the_op_afresh():
    log = []

    @sharded_op(torch.cumsum)
    def flattening(input, dim, *, dtype=None):
        return NotImplemented if input.ndim == 1 else input[:, 0].cumsum(0)[:, None]

    shardplug.register_plugin(flattening)
    logging(torch.cumsum, log, "high", priority=1)
    assert ones(3, 1).cumsum(0).tolist() == [[1], [2], [3]]
    assert log == ["high", "high"]


def test_a_decision_that_is_cached_does_not_jump_the_queue():
    def describe(input):
        return rules.Dims({input: [0]}, [0]) if input.ndim == 1 else None

    first = rules.labelled(
        torch.neg, describe, local=torch.zeros_like, otherwise=lambda input: call_next(input[:, 0])
    )
    shardplug.register_plugin(first)
    for _ in range(2):
        assert [(-ones(3, 1)[:, 0]).tolist() for _ in range(2)] == [[0, 0, 0]] * 2
        assert (-ones(3, 1)).tolist() == [-1, -1, -1]


def test_the_last_one_reaches_the_fallback():
    FallbackWarning.issued.clear()
    logging(torch.histc, [], "only")
    with pytest.warns(FallbackWarning):
        assert ones(3).histc(2, 0, 1).tolist() == [0, 3]


def test_it_works_only_in_an_implementation():
    local = rules.labelled(torch.sin, lambda x: rules.Dims({x: [0]}, [0]), local=call_next)
    fallback = shardplug.hookimpl(lambda: lambda func, args, kwargs, process_group: call_next())
    shardplug.register_plugin(SimpleNamespace(local=local, shardplug_fallback=fallback))
    for misuse in (lambda: call_next(ones(3)), ones(3).sin, ones(3).sin, ones(3).histc):
        with pytest.raises(RuntimeError, match="only while an implementation"):
            misuse()


@pytest.mark.parametrize("through", [torch.sin, torch.cos])
def test_endless_self_dispatch_is_named(through):
    sin = sharded_op(torch.sin)(lambda input: through(input + 1))
    cos = sharded_op(torch.cos)(lambda input: input.sin())
    shardplug.register_plugin(SimpleNamespace(sin=sin, cos=cos), "looping")
    with pytest.raises(RecursionError, match=r"'looping' implements torch\.sin \(.*call_next"):
        ones(3).sin()
    assert ones(3).sum() == 3


def test_recursion_that_ends_is_allowed():
    @sharded_op(torch.pow)
    def by_steps(types, args, kwargs, process_group):
        x, n = args
        return x * x ** (n - 1) if n > 1 else x

    shardplug.register_plugin(by_steps)
    assert ((ones(3) * 2) ** 30).tolist() == [2**30] * 3
