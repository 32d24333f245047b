"""What the shm transport adds to the contract that tests/test_collectives.py checks."""

import functools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import shardplug
from shardplug.errors import CollectiveError
from shardplug_shm import _setup, _transport


def fresh_group():
    group = shardplug.group_of(dist.new_group())
    assert group.transport.name == "shm"
    return group


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("slot", [4096, _setup.SLOT_BYTES])
def test_sizes_around_the_buffer_give_the_rank_order_sum(slot, monkeypatch):
    monkeypatch.setattr(_setup, "SLOT_BYTES", slot)
    group = fresh_group()
    rank, size, full = group.rank, group.size, slot // 4
    terms = torch.randn(size, 5 * full) * 10.0 ** torch.randint(-3, 4, (size, 5 * full))
    total = functools.reduce(torch.add, terms)
    for n in [1, 512, 513, full - 1, full, full + 1, 2 * full, 2 * full + 1, 5 * full]:
        assert torch.equal(group.all_reduce(terms[rank, :n].clone()), total[:n])
        sizes = [n - n // 3, 0, 0, 0][: size - 1] + [n // 3]  # noqa: RUF005
        mine = terms[rank, :n]
        assert torch.equal(group.reduce_scatter(mine, sizes), total[:n].split(sizes)[rank])
        runs = [row[:k] for row, k in zip(terms, sizes, strict=True)]
        assert torch.equal(group.all_gather(runs[rank], sizes), torch.cat(runs))
        found = group.all_to_all(mine, sizes, [sizes[rank]] * size)
        assert torch.equal(found, terms[:, :n].split(sizes, 1)[rank].flatten())


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_rounds_as_in_torch(dtype):
    group = shardplug.group_of()
    every = torch.arange(1 << 16).to(torch.int16).view(dtype)
    shuffled = [every[torch.randperm(1 << 16)] for _ in range(8)]
    others = [torch.zeros_like(every), every, -every, every.roll(1), every.roll(1024), *shuffled]
    for other in others:
        terms = [every, other, other.roll(3)][: group.size]
        expected = functools.reduce(torch.add, [term.float() for term in terms]).to(dtype)
        found = group.all_reduce(terms[group.rank].clone())
        assert torch.equal(found.isnan(), expected.isnan())
        numbers = ~expected.isnan()
        assert torch.equal(found[numbers].view(torch.int16), expected[numbers].view(torch.int16))


@pytest.mark.ranks(2)
def test_bits_agree_where_one_rank_flushes_denormals():
    group = shardplug.group_of()
    tiny = torch.ones(8, dtype=torch.int32).view(torch.float32)
    torch.set_flush_denormal(group.rank == 1)
    try:
        group.all_reduce(tiny)
        flushes = (torch.tensor(1e-30) * 1e-10).item() == 0
    finally:
        supported = torch.set_flush_denormal(False)
    assert tiny.view(torch.int32).tolist() == [2] * 8
    assert flushes == (supported and group.rank == 1)


@pytest.mark.ranks(2)
def test_integers_wrap_and_memory_may_be_unaligned():
    group = shardplug.group_of()
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
        x = torch.frombuffer(bytearray(1 + 100 * dtype.itemsize), dtype=dtype, offset=1)
        x.copy_(torch.full((100,), torch.iinfo(dtype).max, dtype=dtype))
        assert group.all_reduce(x).tolist() == [-2] * 100


def test_no_two_dtypes_look_alike_to_the_extension():
    assert len(set(_transport._CODES.values())) == len(_transport._CODES) > 17


X = torch.ones(6)
MISMATCHES = {
    "rank 2 is in all_gather": lambda g, odd: (g.all_gather if odd else g.all_reduce)(X.clone()),
    "all_reduce of torch.int32": lambda g, odd: g.all_reduce(X.int() if odd else X.clone()),
    "all_gather of torch.int32": lambda g, odd: g.all_gather(X.int() if odd else X),
    "complex64": lambda g, odd: g.all_reduce(X[:3].cfloat() if odd else X.clone()),
    "with size 0": lambda g, odd: g.all_reduce(torch.ones(0 if odd else 6)),
    "with size 1000000": lambda g, odd: g.all_reduce(torch.ones(1_000_000 if odd else 6)),
    "sizes [1, 3, 2]": lambda g, odd: g.reduce_scatter(X, [1, 3, 2] if odd else [2, 2, 2]),
    "sizes [5, 7, 6]": lambda g, odd: g.all_gather(X, [5, 7, 6] if odd else [6, 6, 6]),
    # Rank 0's own runs are all as it expects.
    "expects [2, 1, 2]": lambda g, odd: g.all_to_all(X, [2, 2, 2], [2, 2 - odd, 2]),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("difference", MISMATCHES)
def test_different_collectives_raise_on_every_rank(difference):
    group = fresh_group()
    with pytest.raises(CollectiveError, match="entered different collectives") as error:
        MISMATCHES[difference](group, group.rank == 2)
    assert difference in str(error.value)


@pytest.mark.ranks(2)
def test_ctrl_c_ends_a_wait_and_tells_the_peer():
    group = fresh_group()
    if group.rank == 0:
        # The timer's thread can only run if the wait has let go of the GIL.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            group.all_reduce(torch.ones(1 << 20))
        signal.signal(signal.SIGINT, before)
    dist.barrier()
    if group.rank == 1:
        with pytest.raises(CollectiveError, match="on rank 0 ended in KeyboardInterrupt"):
            group.all_reduce(torch.ones(1 << 20))


@pytest.mark.ranks(2)
def test_a_long_wait_sleeps():
    group = shardplug.group_of()
    time.sleep(0.5 * group.rank)
    start = time.thread_time()
    group.all_reduce(torch.ones(1))
    assert time.thread_time() - start < 0.05


@pytest.mark.ranks(4)
def test_overlapping_groups_work_from_different_threads():
    members = [[0, 1], [2, 3], [0, 2], [1, 2, 3], [0, 1, 2, 3]]
    process_groups = [(ranks, dist.new_group(ranks)) for ranks in members]
    groups = [shardplug.group_of(pg) for ranks, pg in process_groups if dist.get_rank() in ranks]
    assert {group.transport.name for group in groups} == {"shm"}

    def sums(group):
        return [group.all_reduce(torch.tensor(i * dist.get_rank())).item() for i in range(200)]

    with ThreadPoolExecutor(len(groups)) as threads:
        for group, found in zip(groups, threads.map(sums, groups), strict=True):
            assert found == [i * sum(group.ranks) for i in range(200)]


@pytest.mark.ranks(2)
def test_sizes_that_do_not_fit_the_tensors_are_refused():
    transport, x = fresh_group().transport, torch.ones(4)
    for sizes in ([4, 5], [4], [9, -1], [1 << 62, 4], [3, 5], [5, 3]):
        with pytest.raises(ValueError, match="the sizes"):
            transport.all_gather(torch.empty(8), x, sizes)
    transport.all_reduce(x)
    assert x.tolist() == [2] * 4
    transport.close()
    with pytest.raises(RuntimeError, match="closed"):
        transport.all_reduce(x)
