"""The collectives of a Group that are started, and waited for later."""

import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from tests.test_collectives import assert_same, both, group_on, leave_gloo_idle, terms_of
from torch.fx.experimental.proxy_tensor import make_fx

import shardplug
from shardplug.errors import CollectiveError, MismatchError, WaitWarning


class FourMethods(shardplug.Transport):
    """A transport that knows nothing of starting."""

    name = "four"
    accepts = all_reduce = reduce_scatter = all_gather = all_to_all = None

    def __init__(self, inner):
        for name in shardplug.Transport.__abstractmethods__:
            setattr(self, name, getattr(inner, name))


def calls_on(group, dtype):
    """The name and arguments of each collective, with unequal and empty runs."""
    rank, size = group.rank, group.size
    x, sizes = terms_of(dtype, size, 7)[0][rank], [5, 0, 2][:size]
    sent = [row[:size] for row in [[2, 0, 3], [1, 0, 0], [0, 4, 1]][:size]]
    return [
        ("all_reduce", x),
        ("reduce_scatter", x[: sum(sizes)], sizes),
        ("all_gather", x),
        ("all_gather", x[: sizes[rank]], sizes),
        ("all_to_all", x[: sum(sent[rank])], sent[rank], [row[rank] for row in sent]),
        ("broadcast", x[:6].view(3, 2), size - 1),
    ]


@pytest.mark.parametrize("transport", ["shm", "gloo", "four methods"])
@pytest.mark.ranks(1, 3)
def test_they_give_what_the_blocking_ones_do(transport):
    group = group_on("shm" if transport == "shm" else "gloo")
    if transport == "four methods":
        group.transport = FourMethods(group.transport)
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e5m2, torch.cfloat, torch.bool):
        calls = calls_on(group, dtype)
        expected = [getattr(group, name)(x.clone(), *rest) for name, x, *rest in calls]
        with torch.inference_mode(dtype.itemsize < 4):
            started = [getattr(group, f"start_{name}")(*args) for name, *args in calls]
        for pending, value in zip(started[::-1], expected[::-1], strict=True):
            assert_same(pending.wait(), value)
            assert pending.wait() is pending.wait()


@both
@pytest.mark.ranks(2)
def test_data_moves_between_the_start_and_the_wait(transport):
    group, x = group_on(transport), torch.ones(300_000)
    if group.rank == 0:
        pending = group.start_all_reduce(x)
        x.zero_()  # the start took a copy
    dist.barrier(signals := dist.new_group())  # so rank 0 did not wait for rank 1 to start
    if group.rank == 1:
        group.all_reduce(x)
    dist.barrier(signals)  # and rank 1 had its result before rank 0 waited
    assert (x if group.rank else pending.wait()).unique().tolist() == [2]


@both
@pytest.mark.ranks(2)
def test_other_collectives_and_dropped_handles_in_between(transport):
    group, x = group_on(transport), torch.ones(3)
    with shardplug.count_collectives() as count:
        first = group.start_all_gather(x * group.rank)
        dropped = weakref.ref(group.start_all_reduce(x))
        assert (count.kinds, dropped()) == ({"all_gather": 1, "all_reduce": 1}, None)
    assert group.exchange(group.rank) == [0, 1]
    for _ in range(70):
        group.start_all_reduce(x)
    assert len(group._in_flight) == 64
    assert group.all_reduce(x * 3).tolist() == [6] * 3
    assert first.wait().tolist() == [0, 0, 0, 1, 1, 1]
    assert not group._in_flight
    assert "shardplug_shm" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.ranks(2)
def test_an_observer_of_a_start_may_communicate():
    group, sums = shardplug.group_of(), []

    class Summing(shardplug.Observer):
        def collective(self, group, kind, nbytes):
            if kind == "all_gather":
                sums.append(group.all_reduce(torch.tensor(nbytes)).item())

    time.sleep(0.05 * group.rank)
    with Summing():
        assert group.start_all_gather(torch.ones(1)).wait().tolist() == [1, 1]
    assert sums == [8]


@pytest.mark.ranks(2)
def test_a_traced_graph_holds_a_started_collective():
    group = shardplug.group_of()
    graph = make_fx(lambda x: group.start_all_gather(x).wait() + 1)(torch.zeros(1))
    assert graph(torch.tensor([5.0 * group.rank])).tolist() == [1, 6]
    assert group.start_all_gather(torch.empty(3, device="meta")).wait().shape == (6,)


@both
@pytest.mark.ranks(2)
def test_the_wait_warns_and_times_out(transport, monkeypatch):
    group = group_on(transport, fresh=True)
    monkeypatch.setenv("SHARDPLUG_TIMEOUT", "0.5")
    earlier = group.start_all_reduce(torch.ones(1))
    earlier.wait()
    if group.rank == 0:
        pending = group.start_all_reduce(torch.ones(1))
        timeout = pytest.raises(CollectiveError, match=r"after 0.5 s .* waiting for rank 1\.")
        with pytest.warns(WaitWarning, match="Pending.wait") as caught, timeout:
            pending.wait()
        assert caught[0].filename == __file__
        with pytest.raises(CollectiveError, match="cannot be used any more"):
            pending.wait()
        assert earlier.wait().item() == 2
    leave_gloo_idle(group, 1)


@both
@pytest.mark.ranks(2)
def test_errors_between_the_start_and_the_wait(transport):
    group = group_on(transport, fresh=True)
    pending = group.start_all_reduce(torch.ones(1))
    group.report_error(IndexError("on every rank"))
    assert group.start_all_reduce(pending.wait()).wait().item() == 4
    if group.rank == 1:
        group.report_error(IndexError("no row 9"))
    with pytest.raises(CollectiveError, match="rank 1 failed alone with IndexError: no row 9"):
        group.start_all_reduce(torch.ones(1)).wait()
    leave_gloo_idle(group, 1)


@both
@pytest.mark.ranks(2)
def test_check_compares_them_at_the_start(transport, monkeypatch):
    monkeypatch.setenv("SHARDPLUG_CHECK", "1")
    group, x = group_on(transport, fresh=True), torch.ones(2)
    pending = group.start_all_reduce(x)
    with pytest.raises(MismatchError, match="rank 0 has 2; rank 1 has 1"):
        group.start_all_reduce(x[group.rank :])
    assert pending.wait().tolist() == group.all_reduce(x).tolist() == [2, 2]


@pytest.mark.ranks(2)
def test_shm_sees_different_sizes_at_the_wait():
    group = group_on("shm", fresh=True)
    pending = group.start_all_reduce(torch.ones(1 + group.rank))
    with pytest.raises(CollectiveError, match="different collectives"):
        pending.wait()


@pytest.mark.ranks(2)
def test_destroying_a_group_completes_what_was_started():
    group = group_on("shm", fresh=True)
    time.sleep(0.15 * group.rank)
    pending = group.start_all_reduce(torch.ones(1))
    dist.destroy_process_group(group.process_group)
    shardplug.group_of(dist.new_group())  # which releases the destroyed ones
    assert group.position is None
    assert pending.wait().item() == 2
