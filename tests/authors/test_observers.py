"""Observers hear of calls and collectives, and can see and change how a call is served."""

import dataclasses
import threading

import pytest
import torch
import torch.nn.functional as F

import shardplug
from shardplug import ChunkShardingSpec, Observer, full_tensor, op_name
from shardplug._tensor import dispatch
from shardplug.errors import FallbackWarning

ROWS, COLUMNS = ChunkShardingSpec(0, [0, 1]), ChunkShardingSpec(1, [0, 1])


class Calls(Observer):
    def __init__(self):
        self.calls = []

    def call(self, call, proceed):
        self.calls.append(call)
        return proceed()


@pytest.mark.ranks(2)
def test_a_call_says_who_served_it_even_when_it_is_repeated():
    x = shardplug.ones(ROWS, 4, 2)
    for _ in range(3):
        x * 2
    with Calls() as heard:
        x * 2
        x.stride()
        with pytest.warns(FallbackWarning):
            x.histc()
    x * 2
    product, stride, histogram, *_ = heard.calls
    assert (op_name(product.func), product.args[1]) == ("torch.Tensor.mul", 2)
    assert (product.served_by.plugin, product.is_op, product.fell_back) == ("ops", True, False)
    assert (stride.served_by, stride.is_op) == (None, False)
    assert (histogram.served_by, histogram.fell_back) == (None, True)
    assert [call.func for call in heard.calls].count(product.func) == 1


@pytest.mark.ranks(2)
def test_observers_nest_and_do_not_hear_each_other():
    events = []

    class Comparing(Observer):
        def call(self, call, proceed):
            events.append((self, "before"))
            result = proceed()
            assert (result - call.args[0]).abs().max() == 1
            events.append((self, "after"))
            return result

    x = shardplug.ones(ROWS, 3)
    with Comparing() as outer, Comparing() as inner:
        x + 1
    assert events == [(outer, "before"), (inner, "before"), (inner, "after"), (outer, "after")]


@pytest.mark.ranks(2)
def test_an_observer_may_choose_the_implementations_and_nothing_of_that_is_cached():
    class Swapping(Observer):
        def call(self, call, proceed):
            if call.func is torch.sin:
                call.implementations = shardplug.op_table().implementations(torch.cos)
            return proceed()

    x = shardplug.zeros(ROWS, 3)
    with Swapping():
        swapped = [torch.sin(x) for _ in range(3)]
    assert [y.tolist() for y in swapped] == [[1, 1, 1]] * 3
    assert torch.sin(x).tolist() == [0, 0, 0]


@pytest.mark.ranks(2)
def test_one_that_hears_only_collectives_leaves_the_fast_path_open(monkeypatch):
    @dataclasses.dataclass
    class Sent(Observer):  # all of these are equal
        def collective(self, group, kind, nbytes):
            heard.append((id(self), group.size, kind, nbytes))

    x, heard = shardplug.ones(ROWS, 4), []
    x * 2
    with Sent() as first:
        with Sent():
            pass
        monkeypatch.setattr(dispatch, "Call", None)  # the slow path would now raise
        y = x * 2
        monkeypatch.undo()
        full_tensor(y)
        shardplug.group_of().exchange(0)
    full_tensor(y)
    assert heard == [(id(first), 2, "all_gather", 8), *[(id(first), 2, None, 0)] * 2]


@pytest.mark.ranks(2)
def test_it_hears_other_threads_and_goes_on_after_an_error():
    x = shardplug.ones(ROWS, 4)
    with Calls() as heard:
        with pytest.raises(RuntimeError):
            x.view(5)
        thread = threading.Thread(target=x.neg)
        thread.start()
        thread.join()
        x.abs()
    assert [call.func.__name__ for call in heard.calls] == ["view", "neg", "abs"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("spec", [ROWS, COLUMNS])
def test_a_runner_names_the_operands_that_every_rank_uses_whole(spec):
    x, weight = torch.randn(2, 5), shardplug.shard_tensor(torch.randn(3, 5), spec)
    with Calls() as heard:
        assert shardplug.Observer.any_hears_calls()
        F.linear(x, weight)
    assert heard.calls[0].runner.replicated == ((0,) if spec.dim == 0 else ())
    assert not shardplug.Observer.any_hears_calls()
