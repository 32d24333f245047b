"""A repeated call takes a shorter way, in C or in Python, and must give what the first did."""

import functools
import gc
import sys
import types

import pytest
import torch
import torch.nn.functional as F

import shardplug
from shardplug import ChunkShardingSpec, full_tensor, rules
from shardplug._tensor import cache
from shardplug.testing import assert_equals_dense

ROWS = ChunkShardingSpec(0, [0, 1])


def use(way, monkeypatch):
    if way == "Python":
        monkeypatch.setattr(cache, "call_key", cache._call_key)
        monkeypatch.setattr(cache, "repeat", cache._repeat)
    elif cache.repeat is cache._repeat:
        pytest.skip("the C extension is not built")


def calls(x, w):
    """Pairs of calls that a key which was too loose would take for one."""
    return [
        *(x * 2, x * 3.5, x.int() * 2, x.int() * 2.0, x.add(x, alpha=2), x.add(x, alpha=3)),
        *(x[1:], x[:1], x[::2], x[1], x[None, 1], x.transpose(0, 1), x.transpose(0, 0)),
        *(x.reshape(2, 8), x.reshape(8, 2), x.narrow(0, torch.tensor(1), 2)),
        *(x.narrow(0, torch.tensor(2), 2), x.sort(1).values, x.sort(dim=0).values),
        *(torch.std(x, True), torch.std(x, 1), x.flip(0), x.flip(0, 1), torch.cat([x, x.t()], 1)),
        *(F.linear(x, w), F.linear(w, x), F.linear(x.t(), w), x * w[0], x * w[0, :, None]),
    ]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["C", "Python"])
def test_repeated_calls_equal_dense(way, monkeypatch):
    use(way, monkeypatch)

    def thrice(x, w):
        with torch.no_grad():
            untracked = calls(x + 1, w) + calls(x + 2, w) + calls(x + 3, w)
        return [y.detach() for y in untracked] + calls(x, w)

    assert_equals_dense(thrice, torch.randn(4, 4), torch.randn(3, 4), limit=8)


@pytest.mark.ranks(2)
def test_modes_and_traces_hear_of_repeated_calls():
    class Listening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            heard.append(func)
            return func(*args, **(kwargs or {}))

    x, heard = shardplug.ones(ROWS, 2, 2), []
    for _ in range(3):
        x.transpose(0, 1)
    with Listening():
        x.transpose(0, 1)
    with shardplug.trace() as trace:
        x.transpose(0, 1)
    assert heard[0] is torch.Tensor.transpose
    x.requires_grad_().sum().backward()
    with Listening():
        assert x.grad.shape == (2, 2)
    assert torch.Tensor.grad.__get__ in heard
    assert "transpose" in str(trace)


@pytest.mark.ranks(2)
def test_adding_a_pending_sum_to_anything():
    def pending():
        return shardplug.PartialTensor.from_local(torch.ones(2))

    ones = torch.ones(2)
    for other in (1, ones, torch.nn.Parameter(ones), shardplug.ones(ROWS, 2), torch.tensor(1)):
        assert (other + pending()).tolist() == (pending() + other).tolist() == [3, 3]
    with shardplug.trace() as trace, torch.device("cpu"):
        assert (ones + pending()).tolist() == [3, 3]
    assert [step.op for step in trace.steps if step.collectives] == ["torch.Tensor.add"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["C", "Python"])
def test_a_repeated_call_that_raises_leaks_nothing_and_leaves_dispatch_on(way, monkeypatch):
    use(way, monkeypatch)
    x, plain = shardplug.ones(ROWS, 2, 2, dtype=torch.int64), torch.ones(2, dtype=torch.int64)
    watched = x, plain, shardplug.layout_of(x), torch.int64

    def work():
        assert full_tensor((x // 1 * plain)[:, 1:]).tolist() == [[1], [1]]
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            x // 0

    for _ in range(3):
        work()
    gc.collect()
    before = list(map(sys.getrefcount, watched))
    for _ in range(20):
        work()
    gc.collect()
    assert list(map(sys.getrefcount, watched)) == before


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["C", "Python"])
def test_long_calls_that_differ_only_at_one_end(way, monkeypatch):
    use(way, monkeypatch)

    def joined(x):
        short = x[:, :1]
        return [
            torch.cat([first, *[x] * 70, last], 1)
            for first, last in [[x, short], [x, x], [short, x]] * 3
        ]

    assert_equals_dense(joined, torch.randn(3, 2), gradients=False, limit=3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["C", "Python"])
def test_a_repeated_write_is_noticed_by_guarded_copies(way, monkeypatch):
    use(way, monkeypatch)
    x = shardplug.ones(ChunkShardingSpec(1, [0, 1]), 3, 4)
    for write in [lambda: x.data.add_(1), lambda: F.silu(x.data, inplace=True)] * 3:
        copy = x.view(4, 3)
        F.silu(x.data, inplace=False)
        assert copy.shape == copy.clone().shape
        write()
        with pytest.raises(shardplug.errors.AliasError):
            copy.clone()


@pytest.mark.ranks(2)
def test_a_rule_decides_once_whichever_way_it_is_reached():
    asked = []

    def describe(x):
        asked.append(x.shape)
        return rules.Dims({x: "ij"}, "ij")

    def plan(x):
        asked.append("view")
        return rules.View(shardplug.layout_of(x), torch.ops.aten.alias)

    rule = rules.labelled(torch.sin, describe)
    shardplug.register_plugin(rule)
    shardplug.register_plugin(rules.view(torch.positive, plan))
    x = shardplug.ones(ROWS, 3, 2)
    for _ in range(3):
        with shardplug.trace():
            traced = x.sin()
        for y in (traced, torch.sin(x), x.sin(), rule((), (x,), {}, None)):
            assert torch.equal(full_tensor(y), torch.ones(3, 2).sin())
        assert torch.positive(x).tolist() == x.tolist()
    assert asked == [(3, 2), "view"]


@pytest.mark.ranks(2)
def test_a_wrapper_around_a_rule_is_never_skipped():
    rule, heard = rules.elementwise(torch.sin), []

    @functools.wraps(rule)
    def wrapper(types, args, kwargs, process_group):
        heard.append(args)
        return rule(types, args, kwargs, process_group)

    shardplug.register_plugin(types.SimpleNamespace(op=wrapper))
    x = shardplug.ones(ROWS, 3)
    for _ in range(3):
        x.sin()
    assert len(heard) == 3
